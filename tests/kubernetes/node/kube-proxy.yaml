apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
clientConnection:
  kubeconfig: /var/lib/pki/admin.kubeconfig
oomScoreAdj: 0
mode: iptables
clusterCIDR: 10.244.0.0/16
# Zero leaves the kernel's settings, some of which are the host's, as they are.
conntrack:
  maxPerCore: 0
  tcpEstablishedTimeout: 0s
  tcpCloseWaitTimeout: 0s
