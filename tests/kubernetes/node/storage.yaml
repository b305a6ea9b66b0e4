# Enough for one claim. A local volume, unlike a hostPath one, obeys a pod's fsGroup.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: local
  annotations:
    storageclass.kubernetes.io/is-default-class: "true"
provisioner: kubernetes.io/no-provisioner
volumeBindingMode: WaitForFirstConsumer
---
apiVersion: v1
kind: PersistentVolume
metadata:
  name: local
spec:
  storageClassName: local
  accessModes: [ReadWriteOnce]
  capacity:
    storage: 10Gi
  local:
    path: /var/lib/volume
  nodeAffinity:
    required:
      nodeSelectorTerms:
        - matchExpressions:
            - {key: kubernetes.io/hostname, operator: In, values: [main]}
