# The server. Build it from the project's root: docker build -f docker/server.Dockerfile .
ARG BASE=debian:12-slim

FROM ${BASE} AS build
RUN apt-get update && apt-get install -y --no-install-recommends \
        cmake gcc libarchive-dev libc6-dev libcjson-dev libcurl4-openssl-dev libevent-dev \
        libpcre2-dev libpq-dev libseccomp-dev libsqlite3-dev libssl-dev libunistring-dev \
        libwslay-dev libyaml-dev ninja-build pkg-config
COPY . /source
RUN cmake -G Ninja -S /source -B /build && cmake --build /build

FROM ${BASE}
# Python and pip are for `reprise runtime build`. No agent code runs in this container.
RUN apt-get update && apt-get install -y --no-install-recommends \
        ca-certificates curl libcurl4 libevent-2.1-7 libpcre2-8-0 libseccomp2 libsqlite3-0 libssl3 \
        libarchive13 libcjson1 libevent-openssl-2.1-7 libpq5 libunistring2 libwslay1 libyaml-0-2 \
        python3 python3-pip tzdata \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /build/reprise /usr/local/bin/reprise
COPY docker/config.json /etc/reprise/config.json
ENV REPRISE_DATA=/data
VOLUME /data
EXPOSE 7420
HEALTHCHECK CMD ["curl", "--fail", "--silent", "http://127.0.0.1:7420/healthz"]
ENTRYPOINT ["reprise"]
CMD ["serve", "--config", "/etc/reprise/config.json", "--listen", "0.0.0.0:7420"]
