"""What `balance` gains, and what it costs."""

from contextlib import closing
from itertools import islice

import numpy as np

from benchmarks.throughput.rates import feedline
from benchmarks.throughput.report import Report
from benchmarks.throughput.workloads import END_ID, Workloads, submit
from feedline import Loader
from tests.support.service import Service

RANKS, ROWS, SEQ_LEN, STEPS = 8, 8, 4096, 200


def balance(work: Workloads, report: Report) -> None:
    """Packed code, with labels and positions."""
    size, keys = RANKS * ROWS, {"mode": "pack", "seq_len": SEQ_LEN}
    with work.server() as server:
        plain, balanced = (
            submit(server, work.code, size, {"split_on": END_ID}, balance=each, **keys)
            for each in (False, True)
        )
        units = size * SEQ_LEN / 1e6
        got = report.race(
            f"Packed code at {SEQ_LEN}, batch {size} (M tokens/s)",
            {
                "Without balance": feedline(server, plain, units),
                "With balance": feedline(server, balanced, units),
            },
        )
        report.ratio("Rate with balance", got["With balance"], [got["Without balance"]], 0.9)
        what = f"The dearest of {RANKS} ranks against their mean"
        report.figure(what, _imbalance(server, plain), "x")
        report.figure("The same with balance", _imbalance(server, balanced), "x", most=1.03)


def _imbalance(server: Service, job: str) -> float:
    """Average over steps, from the batches that each rank is given."""
    costs = np.array([_costs(server, job, rank) for rank in range(RANKS)])
    return float((costs.max(axis=0) / costs.mean(axis=0)).mean())


def _costs(server: Service, job: str, rank: int) -> list[int]:
    place = {"rank": rank, "world_size": RANKS, "start_step": 0, "observe": True}
    with closing(Loader(server.address, job, format="numpy", flatten=True, **place)) as loader:
        lengths = (np.diff(batch["cu_seq_lens_q"]) for batch in islice(loader, STEPS))
        return [np.square(each, dtype=np.int64).sum() for each in lengths]
