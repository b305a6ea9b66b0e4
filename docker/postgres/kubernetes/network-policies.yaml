# These have effect only where the network plugin enforces policies. The servers' own connections
# are not limited, since models, tools and webhooks may be anywhere.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: servers
  namespace: reprise
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: reprise}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: reprise}
        - namespaceSelector:
            matchLabels: {reprise.client: "true"}
      ports:
        - port: 7420
---
# For a PostgreSQL that runs in this namespace, and whose pods you give this label.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: database
  namespace: reprise
spec:
  podSelector:
    matchLabels: {reprise.database: "true"}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: reprise}
        - podSelector:
            matchLabels: {reprise.database: "true"}
      ports:
        - port: 5432
