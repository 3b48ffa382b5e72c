#!/bin/sh
# Train on the compose stack, reweight, kill every container, and compare with a replay.
# The stack has its own name, ports, tokens and volumes, and is removed at the end.
set -eu
cd "$(dirname "$0")/.."

random() { od -An -N8 -tx1 /dev/urandom | tr -d ' \n'; }

project=feedline-smoke-$(random)
FEEDLINE_TOKEN=$(random) FEEDLINE_READER_TOKEN=$(random) REDIS_PASSWORD=$(random)
# These outrank a .env file. A port of 0 is any that is free, and the rank needs no torch.
export FEEDLINE_TOKEN FEEDLINE_READER_TOKEN REDIS_PASSWORD
export DATA_DIR=../examples JOBS=/opt/sample/job.yaml BIND=127.0.0.1
export GRPC_PORT=0 HTTP_PORT=0 REPLICA_GRPC_PORT=0 REPLICA_HTTP_PORT=0
export SERVER_IMAGE="$project-server" TRAINER_IMAGE="$project-trainer" TORCH=

compose() {
    docker compose --project-name "$project" --file docker/compose.yaml --file "$override" \
        --profile replica --profile trainer "$@"
}

fail() {
    echo "FAILED: $1" >&2
    exit 1
}

clean_up() {
    [ "$1" = 0 ] || compose logs --tail 30 >&2 || true
    compose down --volumes --timeout 0
    docker image rm --no-prune "$SERVER_IMAGE" "$TRAINER_IMAGE" >/dev/null || true
    rm "$override"
}

# The first number under a key, in JSON on standard input.
number() { grep -o "\"$1\": *[0-9][0-9]*" | head -n 1 | grep -o '[0-9]*$'; }

# No step from the horizon on has been sent, so reaching it takes a server and a store that work.
horizon() { compose exec -T "$1" feedline status sample --json | number horizon; }

record() { compose logs --no-log-prefix "$@" trainer | grep '^{'; }

last_step() { record --tail 1 | number step || echo -1; }

train_past() {
    deadline=$(($(date +%s) + 120))
    until [ "$(last_step)" -gt "$1" ]; do
        [ "$(date +%s)" -lt "$deadline" ] || fail "the trainer did not pass step $1."
        sleep 0.5
    done
    echo "Trained past step $1."
}

docker compose version >/dev/null || fail "this needs Docker with its Compose plugin."
override=$(mktemp)
cat >"$override" <<'END'
services:
  server: {env_file: !reset []}
  replica: {env_file: !reset []}
  trainer: {command: python /opt/rank.py --checkpoint /checkpoints/loader.json}
networks:
  default: {internal: true}
END
trap 'clean_up $?' EXIT
trap 'exit 130' HUP INT TERM

echo "1. Start Redis, two servers and a trainer, as the project $project"
compose build server trainer
compose up --detach --wait server replica
compose up --detach --no-deps trainer
train_past 100

echo "2. Change the weights"
changed=$(compose exec -T server feedline weights sample code=1 prose=4 --json | number step)
echo "They apply at step $changed."

echo "3. Kill the server: the replica goes on"
compose kill --signal SIGKILL server
step=$(horizon replica)
train_past "$step"

echo "4. Kill Redis and the replica, and start Redis and the server again"
compose kill --signal SIGKILL redis replica
compose up --detach --wait server
step=$(horizon server)
train_past "$step"

echo "5. Kill the trainer, and start it again"
compose kill --signal SIGKILL trainer
step=$(horizon server)
compose up --detach --no-deps trainer
train_past "$step"
resumed=$(compose logs trainer | grep -c 'resuming at step' || true)
[ "$resumed" = 1 ] || fail "the trainer resumed from its checkpoint $resumed times, not once."

echo "6. Replay on a new server, with an empty store"
change="{\"step\": $changed, \"weights\": {\"code\": 1, \"prose\": 4}}"
record | compose exec -T server python -c "$(cat docker/replay.py)" "$JOBS" "$change"
