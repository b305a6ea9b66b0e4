# What code in a sandbox sees. The server holds a copy of this file, and builds it on first use.
ARG BASE=debian:12-slim
FROM ${BASE}
USER root
# A base that has Python is taken as it is; any other must have apt-get.
RUN set -e; \
    if ! command -v python3; then \
        apt-get update; \
        apt-get install -y --no-install-recommends python3 curl ca-certificates; \
        rm -rf /var/lib/apt/lists/*; \
    fi; \
    [ -e /usr/bin/python3 ] || ln -s "$(command -v python3)" /usr/bin/python3; \
    [ -x /usr/bin/prlimit ] || { echo "the base image lacks prlimit, of util-linux" >&2; exit 1; }; \
    [ -e /home/user ] || { mkdir -p /home; ln -s /workspace /home/user; }; \
    echo 'agent:x:65534:65534::/workspace:/bin/sh' >/etc/passwd; \
    echo 'agent:x:65534:' >/etc/group
USER 65534:65534
