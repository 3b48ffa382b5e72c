# Secrets from files, TLS, a Redis password and three servers. See docs/production.md.
# docker compose -f docker/compose.yaml -f docker/production.yaml up

x-server: &server
  environment: &settings
    # Whatever the shell or .env has of these, the files count.
    FEEDLINE_TOKEN: ""
    FEEDLINE_READER_TOKEN: ""
    FEEDLINE_STORE_PASSWORD: ""
    FEEDLINE_TOKEN_FILE: /run/secrets/token
    FEEDLINE_READER_TOKEN_FILE: /run/secrets/reader_token
    FEEDLINE_STORE_PASSWORD_FILE: /run/secrets/redis_password
    FEEDLINE_TLS_CERT: /run/secrets/tls.crt
    FEEDLINE_TLS_KEY: /run/secrets/tls.key
  secrets: [token, reader_token, redis_password, tls.crt, tls.key]
  networks:
    dask:

x-hardened: &hardened
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  init: true
  restart: unless-stopped
  logging: {driver: json-file, options: {max-size: 20m, max-file: "5"}}

# Whoever reaches the scheduler can run code on the servers, so Dask has a network of its own.
x-dask: &dask
  <<: *hardened
  profiles: [dask]
  image: ${SERVER_IMAGE:-feedline:0.2.0}
  pull_policy: never
  networks: [dask]

services:
  redis:
    environment:
      REDIS_PASSWORD: ""
      REDIS_PASSWORD_FILE: /run/secrets/redis_password
    secrets: [redis_password]

  server:
    <<: *server
    environment:
      <<: *settings
      FEEDLINE_JOBS: ${JOBS:-}

  replica:
    <<: *server
    profiles: !reset []
    scale: ${REPLICAS:-2}

  replica-ports:
    profiles: !reset []

  trainer:
    environment:
      FEEDLINE_TOKEN: ""
      FEEDLINE_READER_TOKEN_FILE: /run/secrets/reader_token
      FEEDLINE_TLS: /run/secrets/ca.crt
    secrets: [reader_token, ca.crt]

  scheduler:
    <<: *dask
    command: dask scheduler --host scheduler --no-dashboard

  worker:
    <<: *dask
    command: dask worker tcp://scheduler:8786 --nthreads 1 --memory-limit 0 --no-dashboard
    scale: ${WORKERS:-2}
    depends_on: [scheduler]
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

  prometheus:
    <<: *hardened
    profiles: [prometheus]
    image: ${PROMETHEUS_IMAGE:-prom/prometheus:v3.5.0}
    command: --config.file=/etc/prometheus/prometheus.yaml --storage.tsdb.path=/prometheus
    secrets: [reader_token, ca.crt]
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - metrics:/prometheus
    networks: [default]
    # It has no password of its own, so it stays on loopback whatever BIND says.
    ports:
      - 127.0.0.1:${PROMETHEUS_PORT:-9090}:9090

networks:
  dask:

volumes:
  metrics:

secrets:
  token: {file: "${SECRETS_DIR:-secrets}/token"}
  reader_token: {file: "${SECRETS_DIR:-secrets}/reader_token"}
  redis_password: {file: "${SECRETS_DIR:-secrets}/redis_password"}
  tls.crt: {file: "${SECRETS_DIR:-secrets}/tls.crt"}
  tls.key: {file: "${SECRETS_DIR:-secrets}/tls.key"}
  ca.crt: {file: "${SECRETS_DIR:-secrets}/ca.crt"}
