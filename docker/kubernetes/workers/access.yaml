apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: reprise
  namespace: reprise-workers
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, get, list, watch, delete]
  # A WebSocket opens with GET, and newer API servers ask for create as well.
  - apiGroups: [""]
    resources: [pods/attach]
    verbs: [get, create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: reprise
  namespace: reprise-workers
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: reprise
subjects:
  - kind: ServiceAccount
    name: reprise
    namespace: reprise
