# A worker makes its own user and network namespaces inside its pod, which the runtimes' default
# seccomp profiles refuse. The restricted level allows a Localhost profile instead, and this puts
# one on every node, as reprise/worker.json.
apiVersion: v1
kind: Namespace
metadata:
  name: reprise-nodes
  labels:
    # No lower level allows a hostPath volume.
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: reprise-seccomp
  namespace: reprise-nodes
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: reprise-seccomp
  template:
    metadata:
      labels:
        app.kubernetes.io/name: reprise-seccomp
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      tolerations:
        - operator: Exists
      securityContext:
        # The kubelet makes the directory, for root alone to write.
        runAsUser: 0
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: install
          image: reprise-server
          imagePullPolicy: IfNotPresent
          command:
            - sh
            - -ec
            - |
              trap 'exit 0' TERM
              reprise seccomp-profile >/profiles/worker.json.partial
              mv /profiles/worker.json.partial /profiles/worker.json
              sleep infinity &
              wait
          resources:
            requests: {cpu: 1m, memory: 8Mi}
            limits: {memory: 64Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          # Holds back readiness as a readiness probe would, but stops once it has passed.
          startupProbe:
            exec:
              command: [test, -s, /profiles/worker.json]
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 60
          volumeMounts:
            - {name: profiles, mountPath: /profiles}
      volumes:
        - name: profiles
          hostPath:
            path: /var/lib/kubelet/seccomp/reprise
            type: DirectoryOrCreate
