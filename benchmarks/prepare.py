"""From a raw file to the first batch, against `datasets.map`: `python -m benchmarks.prepare`.

Each side starts with an empty cache, and is timed twice: from the start of its process, and from
the moment at which it has its libraries imported. Both times include loading the tokenizer. The
text repeats no document, since an engine's cache of words would make a repeated one look fast.
"""

import argparse
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import loky
import numpy as np
import psutil

from benchmarks.throughput.report import Report
from tests.support.service import Service

if TYPE_CHECKING:
    from benchmarks.throughput.workloads import Workloads

MB = 10**6
GPT2, SEQ_LEN, BATCH_SIZE = "openai-community/gpt2", 2048, 8
BASELINE = """
import sys
import time

import datasets
import numpy as np
from transformers import AutoTokenizer

path, name, cache, processes = sys.argv[1:]
AutoTokenizer.from_pretrained(name)  # which imports more
imported = time.time()
tokenizer = AutoTokenizer.from_pretrained(name)
data = datasets.load_dataset("json", data_files=path, split="train", cache_dir=cache)
data = data.map(
    lambda batch: tokenizer(batch["text"], return_attention_mask=False),
    batched=True,
    num_proc=int(processes) or None,
    remove_columns=data.column_names,
)
data[:8]
print(imported, time.time())

documents = data.data["input_ids"].combine_chunks()
ids, ends = documents.values.to_numpy(), np.unique(documents.offsets)[1:]
is_open = ids[ends - 1] != tokenizer.eos_token_id
np.save(f"{cache}/ids.npy", np.insert(ids, ends[is_open], tokenizer.eos_token_id))
"""
QUIET = {
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "TRANSFORMERS_VERBOSITY": "error",
}


@dataclass(frozen=True)
class Run:
    """The seconds to the first batch, and the ids of all documents end to end."""

    from_start: float
    from_imported: float
    ids: np.ndarray

    def __str__(self) -> str:
        return f"{self.from_start:5.1f} s from the start, {self.from_imported:5.1f} s once imported"


def write_text(path: Path, megabytes: float, seed: int = 0) -> Path:
    """Write documents of about 3 KB, of words drawn as often as the standard library has them.

    One word in fifty is joined to the next, so that new words keep coming as in real text.
    """
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    words = np.array([w for m in modules for w in m.read_text("utf-8").split()], object)
    gaps, chance = np.array(["", "\n", *[" "] * 48], object), np.random.default_rng(seed)
    with path.open("w") as file:
        written = 0
        while written < megabytes * MB:
            count = chance.integers(20, 700)
            text = "".join(chance.choice(words, count) + chance.choice(gaps, count))
            written += file.write(json.dumps({"text": text}) + "\n")
    return path


def private_bytes(process: psutil.Process) -> int:
    """Resident memory without mapped files, which the system takes back when it needs to."""
    memory = process.memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def job_of(path: Path, tokenizer: str) -> dict[str, object]:
    keys = {"mode": "pack", "seq_len": SEQ_LEN, "tokenizer": tokenizer, "batch_size": BATCH_SIZE}
    return keys | {"sources": {"text": {"path": str(path)}}, "shuffle": False, "epochs": 1}


def feedline(path: Path, tokenizer: str) -> Run:
    """Start a server on the file. Then start another, and give it a small job before this one."""
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder, _server(folder, path) as server:
        _first_batch(server, path, tokenizer)
        from_start = time.perf_counter() - started
        with server.loader("big", fields=["input_ids"], start_step=0, observe=True) as loader:
            ids = np.concatenate([batch["input_ids"].ravel() for batch in loader])
    with tempfile.TemporaryDirectory() as folder, _server(folder, path) as server:
        # Too little text to load the fast engine, whose loading is thus still timed.
        small = write_text(Path(folder, "small.jsonl"), 0.02, seed=1)
        server.submit(job_of(small, tokenizer) | {"name": "small", "batch_size": 1})
        started = time.perf_counter()
        _first_batch(server, path, tokenizer)
        return Run(from_start, time.perf_counter() - started, ids)


def _server(folder: str, path: Path) -> Service:
    return Service(Path(folder), "--data-root", folder, "--data-root", str(path.parent))


def _first_batch(server: Service, path: Path, tokenizer: str) -> None:
    server.rest("POST", "/v1/jobs", job_of(path, tokenizer) | {"name": "big"}).raise_for_status()
    with server.loader("big", timeout=600) as loader:
        next(iter(loader))


def baseline(path: Path, tokenizer: str, processes: int) -> Run:
    """Read and tokenize. With no processes, the tokenizer's own threads use the cores."""
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-c", BASELINE, str(path), tokenizer, cache, str(processes)]
        started = time.time()
        imported, done = map(
            float, subprocess.check_output(command, env=os.environ | QUIET).split()
        )
        return Run(done - started, done - imported, np.load(Path(cache, "ids.npy")))


def check_ids(ours: Run, theirs: Run) -> None:
    """An epoch leaves out only the ids that do not fill a last batch."""
    served, left_out = len(ours.ids), len(theirs.ids) - len(ours.ids)
    if not (left_out < BATCH_SIZE * SEQ_LEN and np.array_equal(ours.ids, theirs.ids[:served])):
        sys.exit("Feedline's ids are not those of `datasets.map`.")
    print(f"  all {served:,} ids served are the same")


def compare(path: Path, tokenizer: str, report: Report) -> None:
    """Print Feedline's speed against the faster way to run the baseline."""
    cores, size = loky.cpu_count(), path.stat().st_size / MB
    report.heading(f"From {size:.0f} MB of text to a first batch: {tokenizer}, {cores} cores")
    theirs = [baseline(path, tokenizer, processes) for processes in (0, cores)]
    for processes, run in zip((None, cores), theirs, strict=True):
        print(f"  {f'datasets.map, num_proc={processes}':34}{run}")
    ours = feedline(path, tokenizer)
    print(f"  {'Feedline':34}{ours}")
    check_ids(ours, theirs[0])
    from_start = min(run.from_start for run in theirs) / ours.from_start
    from_imported = min(run.from_imported for run in theirs) / ours.from_imported
    report.figure("against datasets.map, from the start", from_start, "x", least=10)
    report.figure("against datasets.map, once imported", from_imported, "x", least=10)


def prepare(work: "Workloads", report: Report) -> None:
    """60 MB of unrepeated text with GPT-2, which comes from the Hub or its cache."""
    compare(write_text(work.folder / "unrepeated.jsonl", 60 * work.scale), GPT2, report)


def peak_memory(path: Path, tokenizer: str) -> int:
    """Return the most that `feedline prepare` and its workers held together."""
    with tempfile.TemporaryDirectory() as folder:
        job, peak = Path(folder, "job.yaml"), 0
        job.write_text(json.dumps(job_of(path, tokenizer) | {"name": "big"}))
        command = [sys.executable, "-m", "feedline_server", "prepare", job, "--cache", folder]
        with psutil.Popen(command, stdout=subprocess.DEVNULL) as root:
            while root.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    family = [root, *root.children(recursive=True)]
                    peak = max(peak, sum(map(private_bytes, family)))
                time.sleep(0.1)
    if root.returncode:
        sys.exit(f"A run failed with status {root.returncode}.")
    return peak


def main() -> None:
    """Print the comparison, then the peak memory at each size."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, nargs="?", help="JSONL with `text`, to time on")
    parser.add_argument("--tokenizer", default=GPT2, help="one that adds no start token")
    parser.add_argument("--speed-mb", type=float, default=60, help="0 skips the comparison")
    parser.add_argument("--memory-mb", type=float, nargs="*", default=[200, 2000])
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        made = Path(folder, "text.jsonl")
        if given.file or given.speed_mb:
            path = given.file.resolve() if given.file else write_text(made, given.speed_mb)
            compare(path, given.tokenizer, Report(rounds=1, seconds=0))
        for size in given.memory_mb:
            peak = peak_memory(write_text(made, size), given.tokenizer)
            print(f"{size:.0f} MB of text: {peak / MB:.0f} MB at the peak")


if __name__ == "__main__":
    main()
