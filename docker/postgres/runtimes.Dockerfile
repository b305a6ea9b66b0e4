# The server's image with built runtimes, so that every replica has the same ones. The context is a
# data directory in which they were built.
ARG BASE
FROM ${BASE}
COPY --chown=7420:7420 runtimes /opt/runtimes
