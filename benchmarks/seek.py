"""How long a resume takes, early and late in a job: `python -m benchmarks.seek`."""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from feedline import Loader
from feedline_server import embedded

ROUNDS = 30
STEPS = 10, 10**9


def resume_time(address: str, step: int) -> float:
    """Time a new loader from its creation to its first batch."""
    started = time.perf_counter()
    with Loader(address, "seek", start_step=step, format="numpy") as loader:
        next(loader)
        return time.perf_counter() - started


def main() -> None:
    """Print the median time for each step, and their ratio."""
    with tempfile.TemporaryDirectory() as name:
        folder, sources = Path(name), {}
        for weight in (6, 3, 1):
            path = folder / f"{weight}.npy"
            np.save(path, np.random.default_rng(weight).integers(50_000, size=10**6, dtype="u2"))
            sources[f"s{weight}"] = {"path": path, "weight": weight}
        job = {"name": "seek", "mode": "pack", "seq_len": 2048, "batch_size": 8, "sources": sources}
        with embedded(job, store=None, cache=folder / "cache") as server:
            rounds = [[resume_time(server.address, step) for step in STEPS] for _ in range(ROUNDS)]
    early, late = (statistics.median(times) for times in zip(*rounds, strict=True))
    print(f"step 10: {early * 1e3:.1f} ms   step 10^9: {late * 1e3:.1f} ms   {late / early:.2f} x")


if __name__ == "__main__":
    main()
