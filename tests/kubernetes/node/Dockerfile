# A node of the test cluster. scripts/cluster builds it, with this folder and bin/ as its context.
FROM reprise-base:test
RUN apt-get update && apt-get install -y --no-install-recommends \
        containerd containernetworking-plugins iproute2 iptables openssl procps runc \
    && rm -rf /var/lib/apt/lists/*
COPY bin /usr/local/bin
COPY node /etc/node
ENV KUBECONFIG=/var/lib/pki/admin.kubeconfig CONTAINERD_NAMESPACE=k8s.io
ENTRYPOINT ["/etc/node/entry"]
