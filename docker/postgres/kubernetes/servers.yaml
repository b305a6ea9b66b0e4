# What differs from the one server of docker/kubernetes/server.yaml.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: reprise
  namespace: reprise
spec:
  replicas: 3
  minReadySeconds: 5
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    spec:
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: reprise}
          # Pods that an update is about to remove do not count.
          matchLabelKeys: [pod-template-hash]
      initContainers:
        # Offers the runtimes of an image that was made by runtimes.Dockerfile.
        - name: runtimes
          image: reprise-server
          imagePullPolicy: IfNotPresent
          command: [sh, -ec, "[ ! -d /opt/runtimes ] || ln -sfn /opt/runtimes /data/runtimes"]
          resources:
            requests: {cpu: 1m, memory: 8Mi}
            limits: {memory: 64Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: data, mountPath: /data}
      containers:
        - name: reprise
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: REPRISE_ADVERTISE_URL
              value: http://$(POD_IP):7420
            # Named, so that no pod starts without them. With no database, each replica would keep
            # a journal of its own, and a retry that reached another would run twice.
            - name: REPRISE_DATABASE_URL
              valueFrom:
                secretKeyRef: {name: reprise, key: REPRISE_DATABASE_URL}
            - name: REPRISE_API_KEY
              valueFrom:
                secretKeyRef: {name: reprise, key: REPRISE_API_KEY}
            - name: REPRISE_CLUSTER_SECRET
              valueFrom:
                secretKeyRef: {name: reprise, key: REPRISE_CLUSTER_SECRET}
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          lifecycle:
            # Requests keep coming until every node has learnt that the pod is going.
            preStop:
              exec:
                command: [sleep, "5"]
      volumes:
        - name: data
          emptyDir: {sizeLimit: 10Gi}
