# Three servers on a PostgreSQL of yours. See docs/operations/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../kubernetes
  - disruption-budget.yaml
  - network-policies.yaml
patches:
  # The servers keep nothing, so they need no volume or name of their own.
  - target: {kind: StatefulSet, name: reprise}
    options: {allowKindChange: true}
    patch: |
      - {op: replace, path: /kind, value: Deployment}
      - {op: remove, path: /spec/serviceName}
      - {op: remove, path: /spec/volumeClaimTemplates}
  - path: servers.yaml
images:
  - name: reprise-server
    newTag: 0.1.0
