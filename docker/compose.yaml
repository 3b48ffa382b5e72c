# `docker compose up` serves a sample job. docs/docker.md has the variables and the profiles.
name: feedline

x-settings: &settings
  FEEDLINE_STORE: redis://redis:6379/0
  FEEDLINE_TOKEN: ${FEEDLINE_TOKEN:-}
  FEEDLINE_READER_TOKEN: ${FEEDLINE_READER_TOKEN:-}
  # Without a token, whoever reaches a port may do everything, so all are published on loopback.
  FEEDLINE_INSECURE: "true"

x-server: &server
  build:
    context: ..
    dockerfile: docker/Dockerfile
    args: [BASE_IMAGE, EXTRAS]
  init: true
  restart: unless-stopped
  networks:
    default:
      # One name for the addresses of all the servers that are up.
      aliases: [servers]
  volumes:
    - cache:/var/lib/feedline
    - ${DATA_DIR:-../examples}:/data:ro
  depends_on:
    redis: {condition: service_healthy}

services:
  redis:
    image: redis:7.2-alpine
    # A change is on disk before it is acknowledged, and no key is ever evicted.
    command: redis-server --appendonly yes --appendfsync always --maxmemory-policy noeviction
    restart: unless-stopped
    volumes:
      - redis:/data
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 2s
      start_period: 1m

  server:
    <<: *server
    environment:
      <<: *settings
      FEEDLINE_JOBS: ${JOBS-/opt/sample/job.yaml}
    ports:
      - 127.0.0.1:${GRPC_PORT:-7470}:7470
      - 127.0.0.1:${HTTP_PORT:-7471}:7471

  # It needs no job file: a server serves every job in its store.
  replica:
    <<: *server
    profiles: [replica]
    environment: *settings
    ports:
      - 127.0.0.1:${REPLICA_GRPC_PORT:-7472}:7470
      - 127.0.0.1:${REPLICA_HTTP_PORT:-7473}:7471

  trainer:
    profiles: [trainer]
    build:
      context: ..
      dockerfile: docker/trainer.Dockerfile
      args: [BASE_IMAGE, TORCH]
    command: >-
      python /opt/train_ddp.py --address servers:7470 --job sample --steps ${STEPS:-20000}
      --checkpoint /checkpoints/tiny.pt --record /checkpoints/rows
    init: true
    restart: on-failure
    environment:
      FEEDLINE_TOKEN: ${FEEDLINE_READER_TOKEN:-${FEEDLINE_TOKEN:-}}
    volumes:
      - checkpoints:/checkpoints
    depends_on:
      server: {condition: service_healthy}

volumes:
  cache:
  checkpoints:
  redis:
