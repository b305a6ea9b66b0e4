apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
tlsCertFile: /var/lib/pki/kubelet.crt
tlsPrivateKeyFile: /var/lib/pki/kubelet.key
authentication:
  x509:
    clientCAFile: /var/lib/pki/ca.crt
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
# Refuses to start, rather than change the host's settings, if the entry script missed one.
protectKernelDefaults: true
makeIPTablesUtilChains: false
oomScoreAdj: 0
maxPods: 250
# There is no DNS. This makes a pod's look-ups fail at once.
clusterDNS: [127.0.0.1]
resolvConf: ""
# The disk is the host's, and a collected image could not be pulled again.
imageGCHighThresholdPercent: 100
evictionHard:
  nodefs.available: 0%
  nodefs.inodesFree: 0%
  imagefs.available: 0%
  imagefs.inodesFree: 0%
