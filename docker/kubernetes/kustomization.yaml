apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - server.yaml
  - seccomp.yaml
  - workers
images:
  - name: reprise-server
    newTag: 0.1.0
configMapGenerator:
  - name: reprise
    namespace: reprise
    files: [config.json]
