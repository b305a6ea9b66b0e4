apiVersion: v1
kind: Namespace
metadata:
  name: reprise-workers
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
---
apiVersion: v1
kind: ResourceQuota
metadata:
  name: workers
  namespace: reprise-workers
spec:
  hard:
    pods: "300"
    requests.cpu: "30"
    limits.memory: 150Gi
    services: "0"
    persistentvolumeclaims: "0"
---
# Has effect only where the network plugin enforces policies.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: deny-all
  namespace: reprise-workers
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
