# `docker compose up` serves a sample job. docs/docker.md has the variables and the profiles.
name: feedline

x-hardened: &hardened
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  init: true
  restart: unless-stopped
  # Logs share a disk with Redis, which exits when that is full.
  logging: {driver: json-file, options: {max-size: 20m, max-file: "5"}}

x-image: &image
  <<: *hardened
  image: ${SERVER_IMAGE:-feedline:0.2.0}
  pull_policy: never
  build:
    context: ..
    dockerfile: docker/Dockerfile
    args: [BASE_IMAGE, EXTRAS]

x-with-data: &with-data
  <<: *image
  env_file:
    - {path: ../.env, required: false}
    - {path: .env, required: false}
  volumes:
    - cache:/var/lib/feedline
    - type: bind
      source: ${DATA_DIR:-../examples}
      target: /data
      read_only: true
      bind: {create_host_path: false}

x-server: &server
  <<: *with-data
  networks:
    # One name for the addresses of all the servers that are up.
    default: {aliases: [servers]}
    store:

services:
  redis:
    <<: *hardened
    image: redis:7.2-alpine
    user: redis
    environment:
      REDIS_PASSWORD: ${REDIS_PASSWORD:-}
      REDIS_PASSWORD_FILE: /dev/null
    # A change is on disk before it is acknowledged, and no key is ever evicted.
    command:
      - sh
      - -c
      - >-
        password=$${REDIS_PASSWORD:-$$(tr -d '\r' <$$REDIS_PASSWORD_FILE)} &&
        exec redis-server --appendonly yes --appendfsync always --maxmemory-policy noeviction
        --protected-mode no --requirepass "$$password"
    healthcheck:
      test: >-
        REDISCLI_AUTH=$${REDIS_PASSWORD:-$$(tr -d '\r' <$$REDIS_PASSWORD_FILE)}
        redis-cli ping 2>/dev/null | grep -q PONG
      interval: 2s
      start_period: 1m
    networks: [store]
    volumes:
      - redis:/data

  server:
    <<: *server
    environment:
      - FEEDLINE_JOBS=${JOBS-/opt/sample/job.yaml}
      - &store FEEDLINE_STORE=redis://redis:6379/0
      - &password FEEDLINE_STORE_PASSWORD=${REDIS_PASSWORD:-}
      - &bind FEEDLINE_PUBLISHED_ON=${BIND:-127.0.0.1}
      # An empty value would hide the token in `env_file`, so it gets a name that nothing reads.
      - &token ${FEEDLINE_TOKEN:+FEEDLINE}_TOKEN=${FEEDLINE_TOKEN:-}
      - &reader ${FEEDLINE_READER_TOKEN:+FEEDLINE}_READER_TOKEN=${FEEDLINE_READER_TOKEN:-}
    ports:
      - ${BIND:-127.0.0.1}:${GRPC_PORT:-7470}:7470
      - ${BIND:-127.0.0.1}:${HTTP_PORT:-7471}:7471
    depends_on:
      redis: {condition: service_healthy}

  # It needs no job file: a server serves every job in its store.
  replica:
    <<: *server
    profiles: [replica]
    environment: [*store, *password, *bind, *token, *reader]
    depends_on:
      redis: {condition: service_healthy}
      replica-ports: {condition: service_started}

  replica-ports:
    <<: *image
    profiles: [replica]
    command: python /opt/forward.py replica 7470 7471
    ports:
      - ${BIND:-127.0.0.1}:${REPLICA_GRPC_PORT:-7472}:7470
      - ${BIND:-127.0.0.1}:${REPLICA_HTTP_PORT:-7473}:7471

  trainer:
    <<: *hardened
    profiles: [trainer]
    image: ${TRAINER_IMAGE:-feedline-trainer:0.2.0}
    pull_policy: never
    build:
      context: ..
      dockerfile: docker/trainer.Dockerfile
      args: [BASE_IMAGE, TORCH]
    command: >-
      python /opt/train_ddp.py --address servers:7470 --job sample --steps ${STEPS:-20000}
      --checkpoint /checkpoints/tiny.pt --record /checkpoints/rows
    restart: on-failure
    environment:
      FEEDLINE_TOKEN: ${FEEDLINE_READER_TOKEN:-${FEEDLINE_TOKEN:-}}
    volumes:
      - checkpoints:/checkpoints
    depends_on:
      server: {condition: service_healthy}

networks:
  store: {internal: true}

volumes:
  cache:
  checkpoints:
  redis:
