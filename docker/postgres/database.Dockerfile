# One PostgreSQL, of the base's version, with no standby.
ARG BASE=debian:12-slim
FROM ${BASE}
ARG DEBIAN_FRONTEND=noninteractive
RUN apt-get update && apt-get install -y --no-install-recommends postgresql-common \
    && echo 'create_main_cluster = false' >>/etc/postgresql-common/createcluster.conf \
    && apt-get install -y --no-install-recommends postgresql \
    && rm -rf /var/lib/apt/lists/* \
    && ln -s /usr/lib/postgresql/*/bin/* /usr/local/bin/
COPY --chown=postgres database.sh /usr/local/lib/
USER postgres
ENV PGDATA=/var/lib/postgresql/data PGHOST=/tmp
VOLUME /var/lib/postgresql
EXPOSE 5432
# SIGTERM would wait for the servers to disconnect.
STOPSIGNAL SIGINT
CMD ["sh", "/usr/local/lib/database.sh"]
