# The workers' image with a runtime's packages. The server builds it, and supplies its context.
ARG BASE
FROM ${BASE}
COPY packages /opt/runtime
