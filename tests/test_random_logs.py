"""Random logs of every kind of change, in every mode, through a real server and against a model.

Each token id occurs in one record only, so a batch tells exactly what it was made from.
SEEDS=20 tries more logs than one for each mode.
"""

import os
import random
from collections import defaultdict
from itertools import count

import pytest

from feedline import Control
from tests.support import wait_until
from tests.support.model import Passes
from tests.support.service import Service

STEPS, LONGEST = 36, 12
MODES = {
    "rows": {},
    "pad": {"mode": "pad", "seq_len": 8},
    "bucket": {"mode": "bucket", "buckets": {6: 4, LONGEST: 2}, "batch_size": None},
    "pack": {"mode": "pack", "seq_len": 8},
    "binpack": {"mode": "binpack", "seq_len": 16},
    "pack, repack": {"mode": "pack", "seq_len": 8, "repack": True, "max_piece": 7},
    "binpack, repack": {"mode": "binpack", "seq_len": 16, "repack": True},
}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("service")) as server:
        yield server


class RandomJob:
    def __init__(self, service, keys, seed):
        self.service, self.keys, self.rng = service, keys, random.Random(seed)
        self.records, self.files, self._ids = {}, defaultdict(list), count(1)
        column = {"tokens": "ids"} if keys else {}
        sources = {name: {"path": self.file(name, 14), "weight": 1, **column} for name in "ab"}
        self.first = {name: source["path"] for name, source in sources.items()}
        self.log = [self.change(step) for step in sorted(self.rng.choices(range(STEPS - 6), k=8))]
        spec = {"batch_size": 4, "seed": seed, "schedule": self.log[:3]} | keys
        self.name = service.job(sources=sources, **spec)
        for change in self.log[3:]:
            answer = service.rest("POST", f"/v1/jobs/{self.name}/changes", change)
            assert answer.is_success, answer.text
            url = f"/v1/jobs/{self.name}/changes/{answer.json()['id']}"
            wait_until(lambda url=url: service.rest("GET", url).json()["state"] != "preparing", url)
            assert (error := service.rest("GET", url).json()["error"]) is None, error

    def file(self, source, size):
        lengths = [self.rng.randint(1, LONGEST) for _ in range(size)]
        records = [[next(self._ids) for _ in range(length)] for length in lengths]
        path = self.service.records({"ids": ids} for ids in records)
        self.records[path] = records
        self.files[source].append(path)
        return path

    def change(self, step):
        rng, source = self.rng, self.rng.choice("ab")
        change = {"step": step, "weights": {"a": 1, "b": rng.choice([0.3, 1, 3])}}
        if rng.random() < 0.6:
            files = rng.choices(self.files[source], k=2)
            places = [{"file": f, "row": rng.randrange(len(self.records[f]))} for f in files]
            change["exclude"] = {source: places}
        if rng.random() < 0.35:
            change["append"] = {source: self.file(source, rng.choice([1, 6]))}
        if "buckets" not in self.keys and rng.random() < 0.4:
            change["batch_size"] = rng.choice([2, 4, 6])
        if "max_piece" in self.keys and rng.random() < 0.5:
            change["seq_len"] = rng.choice([3, 8, 20])
        return change

    def by_bucket(self, records):
        tokens = defaultdict(list)
        for ids in records:
            tokens["buckets" in self.keys and len(ids) > 6] += ids
        return tokens.items()


def rows_in(batch):
    """A batch's rows without their padding."""
    rows = batch["input_ids"] if "input_ids" in batch else batch["ids"]
    return [[int(token) for token in row if token] for row in rows]


class Model:
    """What the promises allow, step by step."""

    def __init__(self, job):
        self.job, self.size, self.width = job, 4, job.keys.get("seq_len")
        self.passes = defaultdict(lambda: Passes([]))
        self.apply({"append": job.first})

    def apply(self, change):
        job = self.job
        self.size, self.width = (
            change.get("batch_size", self.size),
            change.get("seq_len", self.width),
        )
        for name, places in change.get("exclude", {}).items():
            for bucket, tokens in job.by_bucket(job.records[p["file"]][p["row"]] for p in places):
                self.passes[name, bucket].exclude(tokens)
        for name, path in change.get("append", {}).items():
            for bucket, tokens in job.by_bucket(job.records[path]):
                self.passes[name, bucket].append(tokens)

    def serve(self, rows):
        assert all(rows), "a row is empty"
        assert "buckets" in self.job.keys or len(rows) == self.size
        tokens = [token for row in rows for token in row]
        for each in self.passes.values():
            each.serve([token for token in tokens if token in each.times])
        assert all(any(token in each.times for each in self.passes.values()) for token in tokens)


def train(service, job):
    """Return each step's rows over two ranks, and the checkpoint before it."""
    model, steps, saved = Model(job), [], []
    with service.ranks(job.name, 2) as ranks:
        for step in range(STEPS):
            for change in (each for each in job.log if each["step"] == step):
                model.apply(change)
            saved.append(ranks[0].state_dict())
            batches = [next(rank) for rank in ranks]
            steps.append([row for batch in batches for row in rows_in(batch)])
            model.serve(steps[-1])
            assert (
                "pack" not in job.keys.get("mode", "")
                or batches[0]["input_ids"].shape[1] == model.width
            )
    assert max(each.epoch for each in model.passes.values()) >= 1
    return steps, saved


def check_find(service, job, steps):
    for source, file in ((name, files[-1]) for name, files in job.files.items()):
        ids, query = set(job.records[file][0]), {"source": source, "file": file, "row": 0}
        seen = [
            (s, r) for s, rows in enumerate(steps) for r, row in enumerate(rows) if ids & set(row)
        ]
        found = service.rest("GET", f"/v1/jobs/{job.name}/find", params=query).json()
        assert [(at["step"], at["row"]) for at in found["served"]] == [
            p for p in seen if p[0] < STEPS
        ]
        coming = found["next"] and (found["next"]["step"], found["next"]["row"])
        later = [place for place in seen if place[0] >= STEPS]
        assert ([coming] if coming and coming[0] < len(steps) else []) == later[:1]


def check_full_step(service, job, rows):
    full = service.rest("GET", f"/v1/jobs/{job.name}/steps/{STEPS}", params={"full": True}).json()
    for row, report in zip(rows, full["rows"], strict=True):
        known = [job.records[record["file"]][record["row"]] for record in report["records"]]
        assert set(row) <= {token for ids in known for token in ids}
        texts = " ".join(record["text"] for record in report["records"])
        assert texts == (" ".join(map(str, row)) if job.keys else str({"ids": row}))


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", "1"))))
@pytest.mark.parametrize("mode", MODES)
def test_every_token_comes_once_in_an_epoch(service, mode, seed):
    job = RandomJob(service, MODES[mode], 100 * seed + list(MODES).index(mode))
    steps, saved = train(service, job)
    with service.loader(job.name, observe=True) as alone:
        for step in (STEPS - 1, job.log[4]["step"], 2):
            alone.load_state_dict(saved[step])
            assert rows_in(next(alone)) == steps[step]
        alone.seek(STEPS)
        steps += [rows_in(next(alone)) for _ in range(STEPS)]
    check_find(service, job, steps)
    control = Control(service.url)
    control.restore(control.export(job.name), name=f"{job.name}-copy")
    with service.loader(f"{job.name}-copy") as copy:
        assert rows_in(next(copy)) == steps[STEPS]
    check_full_step(service, job, steps[STEPS])
