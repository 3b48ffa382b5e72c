"""The examples, run as their instructions say."""

import hashlib
import json
import subprocess
import sys
from collections import defaultdict
from itertools import islice
from pathlib import Path

from feedline import Loader
from feedline_server import embedded
from tests.support import free_port

EXAMPLES = Path(__file__).parents[1] / "examples"


def train(address, folder, ranks, steps):
    """Run the example, and return the hashes of the rows of each step that it trained on."""
    record = folder / f"on-{ranks}"
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    options = [f"--address={address}", f"--steps={steps}", f"--record={record}"]
    options += [f"--checkpoint={folder / 'tiny.pt'}"]
    subprocess.run([*torchrun, EXAMPLES / "train_ddp.py", *options], check=True)
    batches = defaultdict(list)
    for rank in range(ranks):
        for line in map(json.loads, (record / f"rank{rank}.jsonl").read_text().splitlines()):
            batches[line["step"]] += line["rows"]
    return batches


def replay(address, steps):
    with Loader(address, "example", start_step=0, observe=True, format="numpy") as loader:
        return [
            [hashlib.sha256(row.tobytes()).hexdigest() for row in batch["input_ids"]]
            for batch in islice(loader, steps)
        ]


def test_two_ranks_then_a_resume_on_one_train_on_the_batches_of_a_replay(tmp_path):
    with embedded(EXAMPLES / "job.yaml", store=None, cache=tmp_path / "cache") as server:
        first = train(server.address, tmp_path, ranks=2, steps=12)
        second = train(server.address, tmp_path, ranks=1, steps=20)
        expected = list(enumerate(replay(server.address, 20)))
    assert list(first.items()) == expected[:12]
    assert list(second.items()) == expected[12:]
