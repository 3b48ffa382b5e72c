# DATA_DIR=/path/to/data docker compose -f docker/compose.yaml up --build
#
# The server sees DATA_DIR as /data, and reads it as user 10001.
name: feedline

services:
  server:
    build:
      context: ..
      dockerfile: docker/Dockerfile
    command: [feedline, serve]
    init: true
    restart: unless-stopped
    environment:
      FEEDLINE_HOST: 0.0.0.0
      FEEDLINE_STORE: redis://redis:6379/0
      FEEDLINE_CACHE: /var/lib/feedline/cache
      FEEDLINE_DATA_ROOT: /data
      # Whoever reaches the ports may do everything, so they are published on loopback only.
      FEEDLINE_INSECURE: "true"
    ports:
      - 127.0.0.1:7470:7470
      - 127.0.0.1:7471:7471
    volumes:
      - cache:/var/lib/feedline
      - ${DATA_DIR:-../examples}:/data:ro
    depends_on:
      redis:
        condition: service_healthy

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
      retries: 30

volumes:
  cache:
  redis:
