"""Writes the fixture of a format version: `python -m tests.formats WORK_FOLDER tests/formats/vN`.

The work folder's path ends up in the records. A released fixture is never written again.
"""

import json
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

from feedline import Control
from tests.formats import batches
from tests.support.redis_server import RedisServer
from tests.support.servers import write_rows
from tests.support.service import Service

TEXT = {"text": "id", "weight": 1}
JOBS = {
    "rows": {"sources": {"a": {"path": "a.jsonl"}, "b": {"path": "b.jsonl"}}},
    "packed": {
        "mode": "pack",
        "seq_len": 6,
        "tokenizer": "bytes",
        "sources": {"a": {"path": "a.jsonl", **TEXT}, "b": {"path": "b.jsonl", **TEXT}},
        "schedule": [{"step": 6, "ramp_steps": 4, "weights": {"a": 1, "b": 3}}],
    },
    "repacked": {
        "mode": "pack",
        "seq_len": 6,
        "repack": True,
        "tokenizer": "bytes",
        "tokens": "1K",
        "sources": {
            "a": {"path": "a.jsonl", **TEXT},
            "b": {"path": "b.jsonl", "expand": "file", **TEXT},
        },
        "schedule": [
            {"step": 1, "append": {"a": "c.jsonl"}},
            {"step": 3, "exclude": {"a": [{"file": "a.jsonl", "row": 1}]}, "seq_len": 4},
            {
                "step": 6,
                "sources": {"b": {"path": ["b.jsonl", "more/d.jsonl"], "expand": "file", **TEXT}},
            },
            {
                "step": 7,
                "sources": {"b": {"path": "more/d.jsonl", "expand": "file", **TEXT}},
            },
            {"step": 8, "ramp_steps": 4, "weights": {"a": 3}},
            {"step": 9, "sources": {"a": {"path": "b.jsonl", "text": "id"}}},
            {"step": 10, "batch_size": 4, "steps_per_epoch": "auto"},
        ],
    },
    "streamed": {"sources": {"a": {"path": "[ab].jsonl", "streaming": True}}},
}


def train(server):
    """Leave each job with a trainer's change, an operator's, and a checkpoint between them."""
    control, found = Control(server.url), {}
    for name, keys in JOBS.items():
        server.job(name=name, batch_size=2, **keys)
        with server.loader(name) as loader:
            batches(loader, 2)
            loader.change(
                sources={"c": {"path": "c.jsonl", "weight": 1} | (TEXT if "mode" in keys else {})}
            )
            batches(loader, 2)
            state = loader.state_dict()
        control.update_weights(name, {"c": 2}, step=5, note="more of c")
        with server.loader(name, observe=True, start_step=0) as loader:
            found[name] = {"checkpoint": state, "batches": batches(loader, 12)}
        found[name] |= {"sources": control.status(name)["sources"], "export": control.export(name)}
    return found


def dump(redis):
    """Return the commands that make a Redis hold what this one does."""
    commands = []
    for key in sorted(redis.command("KEYS", "*")):
        kind = redis.command("TYPE", key)
        if kind == "hash":
            commands += [["HSET", key, *item] for item in redis.command("HGETALL", key).items()]
        elif kind == "list":
            commands.append(["RPUSH", key, *redis.command("LRANGE", key, 0, -1)])
        else:
            commands.append(["SET", key, redis.command("GET", key)])
    return commands


def main(work, target):
    work.mkdir()
    target.mkdir()
    for name, count in (("a", 7), ("b", 5), ("c", 3)):
        write_rows(work, name, count)
    (work / "more").mkdir()
    write_rows(work / "more", "d", 4)
    with RedisServer(work / "redis") as redis, Service(work, "--store", redis.url) as server:
        train(server)
        (target / "redis.json").write_text(json.dumps(dump(redis), indent=0))
    shutil.rmtree(work / ".feedline/cache/jobs")
    with Service(work) as server:
        (target / "jobs.json").write_text(json.dumps(train(server)))
    with closing(sqlite3.connect(work / ".feedline/state.db")) as database:
        database.execute("VACUUM INTO ?", [str(target / "state.db")])
    # A streamed file's entry is of use only beside that very file.
    left_out = shutil.ignore_patterns("*.lock", "streams")
    shutil.copytree(work / ".feedline/cache", target / "cache", ignore=left_out)
    shutil.rmtree(work)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
