# The server in a container, with its workers as sibling containers. See docs/operations/docker.md.
services:
  reprise:
    build:
      context: ..
      dockerfile: docker/server.Dockerfile
      args:
        BASE: ${REPRISE_BASE:-debian:12-slim}
    ports:
      - 127.0.0.1:${REPRISE_PORT:-7420}:7420
    environment:
      - REPRISE_API_KEY
      - OPENAI_API_KEY
      - OPENAI_BASE_URL
      - ANTHROPIC_API_KEY
      - HF_TOKEN
      - REPRISE_MODEL
    volumes:
      - data:/data
      - ${REPRISE_CONFIG:-./config.json}:/etc/reprise/config.json:ro
      # Whoever has this socket has the machine. Workers never get it.
      - ${DOCKER_SOCKET:-/var/run/docker.sock}:/var/run/docker.sock
    read_only: true
    tmpfs:
      - /tmp
    cap_drop:
      - ALL
    # To read a configuration file that only its owner on the host may read.
    cap_add:
      - DAC_OVERRIDE
    security_opt:
      - no-new-privileges
    restart: unless-stopped
    # Writes in flight settle before the server exits.
    stop_grace_period: 1m

volumes:
  data:
