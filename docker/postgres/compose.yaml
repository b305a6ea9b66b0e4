# Three servers on one PostgreSQL, behind one address. See docs/operations/docker.md.
x-build: &build
  context: .
  args:
    BASE: ${REPRISE_BASE:-debian:12-slim}

x-confined: &confined
  read_only: true
  tmpfs:
    - /tmp
  cap_drop:
    - ALL
  security_opt:
    - no-new-privileges
  restart: unless-stopped

x-environment: &environment
  REPRISE_DATABASE_URL: postgresql://reprise@database/reprise
  PGPASSWORD: ${REPRISE_DATABASE_PASSWORD:?choose a password for the database}
  REPRISE_API_KEY: ${REPRISE_API_KEY:?choose a key for the administrator}
  REPRISE_CLUSTER_SECRET: ${REPRISE_CLUSTER_SECRET:?make one with openssl rand -hex 32}
  REPRISE_PREVIOUS_API_KEY:
  REPRISE_PREVIOUS_CLUSTER_SECRET:
  OPENAI_API_KEY:
  OPENAI_BASE_URL:
  ANTHROPIC_API_KEY:
  HF_TOKEN:
  REPRISE_MODEL:

x-config: &config ${REPRISE_CONFIG:-../config.json}:/etc/reprise/config.json:ro
# Whoever has this socket has the machine. Workers never get it.
x-engine: &engine ${DOCKER_SOCKET:-/var/run/docker.sock}:/var/run/docker.sock

x-server: &server
  <<: *confined
  build:
    <<: *build
    context: ../..
    dockerfile: docker/server.Dockerfile
  # To read a configuration file that only its owner on the host may read.
  cap_add:
    - DAC_OVERRIDE
  networks: [default, database]
  depends_on:
    database: {condition: service_healthy}
  healthcheck:
    test: [CMD, curl, --fail, --silent, "http://127.0.0.1:7420/readyz"]
    interval: 2s
    start_period: 5m
  # Writes in flight settle, and its projects are handed over, before a server exits.
  stop_grace_period: 1m

services:
  proxy:
    <<: *confined
    build:
      <<: *build
      dockerfile: proxy.Dockerfile
    ports:
      - 127.0.0.1:${REPRISE_PORT:-7420}:7420

  # A run needs its runtime on whichever server it wakes, so they share one volume for those.
  reprise1:
    <<: *server
    environment:
      <<: *environment
      REPRISE_ADVERTISE_URL: http://reprise1:7420
    volumes: ["scratch1:/data", "runtimes:/data/runtimes", *config, *engine]

  reprise2:
    <<: *server
    environment:
      <<: *environment
      REPRISE_ADVERTISE_URL: http://reprise2:7420
    volumes: ["scratch2:/data", "runtimes:/data/runtimes", *config, *engine]

  reprise3:
    <<: *server
    environment:
      <<: *environment
      REPRISE_ADVERTISE_URL: http://reprise3:7420
    volumes: ["scratch3:/data", "runtimes:/data/runtimes", *config, *engine]

  database:
    <<: *confined
    build:
      <<: *build
      dockerfile: database.Dockerfile
    environment:
      - REPRISE_DATABASE_PASSWORD
    volumes:
      - database:/var/lib/postgresql
    networks: [database]
    shm_size: 256m
    healthcheck:
      test: [CMD, pg_isready, --quiet, --host=127.0.0.1]
      interval: 2s
      start_period: 5m
    stop_grace_period: 1m

networks:
  database:
    internal: true

volumes:
  database:
  runtimes:
  scratch1:
  scratch2:
  scratch3:
