apiVersion: v1
kind: Namespace
metadata:
  name: reprise
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: reprise
  namespace: reprise
---
apiVersion: v1
kind: Service
metadata:
  name: reprise
  namespace: reprise
spec:
  selector:
    app.kubernetes.io/name: reprise
  ports:
    - {name: http, port: 7420, targetPort: http}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: reprise
  namespace: reprise
spec:
  # A second replica would be another server, with a journal of its own.
  replicas: 1
  serviceName: reprise
  selector:
    matchLabels:
      app.kubernetes.io/name: reprise
  template:
    metadata:
      labels:
        app.kubernetes.io/name: reprise
    spec:
      serviceAccountName: reprise
      # The Service would otherwise set REPRISE_PORT.
      enableServiceLinks: false
      # Writes in flight settle before the server exits.
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 7420
        runAsGroup: 7420
        fsGroup: 7420
        # Otherwise each start would open every file, the keys included, to the group.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: reprise
          image: reprise-server
          imagePullPolicy: IfNotPresent
          ports:
            - {name: http, containerPort: 7420}
          envFrom:
            # REPRISE_API_KEY, and the keys of models.
            - secretRef: {name: reprise, optional: true}
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          # Not /readyz, which fails while the server is paused or workers cannot start. That would
          # cut off the only replica just when its API is needed to see why.
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: config, mountPath: /etc/reprise, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: reprise}
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
