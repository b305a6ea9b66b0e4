# One address in front of the servers of compose.yaml.
ARG BASE=debian:12-slim
FROM ${BASE}
RUN apt-get update && apt-get install -y --no-install-recommends haproxy \
    && rm -rf /var/lib/apt/lists/*
COPY --chown=haproxy haproxy.cfg /etc/haproxy/haproxy.cfg
USER haproxy
EXPOSE 7420
CMD ["haproxy", "-W", "-db", "-f", "/etc/haproxy/haproxy.cfg"]
