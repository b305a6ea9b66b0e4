apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: reprise
  namespace: reprise
spec:
  maxUnavailable: 1
  # No server is ready while the database is away, and that must not keep a node from draining.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: reprise
