# Lets `docker compose up` work from here.
name: feedline
include: [docker/compose.yaml]
