"""One reader that takes batches as fast as they come."""

from functools import partial
from typing import Any

import psutil

from benchmarks.prepare import MB, private_bytes
from benchmarks.throughput import bare, peers
from benchmarks.throughput.race import Entrant, read_for
from benchmarks.throughput.report import Report
from benchmarks.throughput.workloads import (
    BLOB_BYTES,
    END_ID,
    PACK,
    SEQ_LEN,
    SHARES,
    Workloads,
    submit,
)
from feedline import Loader
from tests.support.service import Service

PEERS = {
    "Grain": peers.grain,
    "datasets": peers.datasets_loader,
    "LitData": peers.litdata,
    "Zephon": peers.zephon,
}
SENT, REPACKED = "Feedline, sent", "Feedline, repack and labels"
BY_HAND = "datasets, in memory by hand"
NUMPY, BARE = "Limit: NumPy loop", "Limit: bare gRPC"
IDS = ["input_ids"]
REPACK = PACK | {"repack": True}


def feedline(server: Service, job: str, units: float, **options: Any) -> Entrant:
    """Return a reader with default settings, but for `options`."""
    return Entrant(partial(Loader, server.address, job, **options), units, server.process.pid)


def tokens(work: Workloads, report: Report) -> None:
    """Workload T. The peers have ready-made rows of ids, also where Feedline repacks."""
    others = PEERS | {BY_HAND: peers.datasets_by_hand, NUMPY: peers.numpy_tokens}
    with work.server() as server:
        for size in (8, 64):
            units = size * SEQ_LEN / 1e6
            plain = submit(server, work.tokens, size, **PACK)
            repacked = submit(server, work.token_documents, size, {"split_on": END_ID}, **REPACK)
            entrants = {
                "Feedline": feedline(server, plain, units, fields=IDS),
                SENT: feedline(server, plain, units, fields=IDS, direct=False),
                REPACKED: feedline(server, repacked, units),
                f"{REPACKED}, sent": feedline(server, repacked, units, direct=False),
                **{n: Entrant(partial(f, work.tokens, size), units) for n, f in others.items()},
            }
            got = report.race(f"Tokens, batch {size} (M tokens/s)", entrants)
            ours, loaders = got["Feedline"], [got[name] for name in PEERS]
            report.ratio("Against the NumPy loop", ours, [got[NUMPY]], 0.7 if size == 64 else 0)
            report.ratio("Against the fastest loader", ours, loaders, 5)
            report.ratio("With repack, labels and positions", got[REPACKED], loaders, 2)
            report.ratio("Against slicing by hand", ours, [got[BY_HAND]], 1.5 if size == 8 else 1)


def rows(work: Workloads, report: Report) -> None:
    """Workload R."""
    size = 64
    loaders = PEERS | {"Grain, 2 workers": partial(peers.grain, workers=2)}
    others, units = loaders | {NUMPY: peers.numpy_rows}, size / 1e3
    with work.server() as server:
        entrants = {
            "Feedline": feedline(server, submit(server, work.rows, size), units),
            **{n: Entrant(partial(f, work.rows, size), units) for n, f in others.items()},
        }
        got = report.race(f"Rows of text, batch {size} (k rows/s)", entrants)
    report.ratio("Against the fastest loader", got["Feedline"], [got[n] for n in loaders], 1.5)


def blobs(work: Workloads, report: Report) -> None:
    """Rows of 100 KB."""
    size = 8
    with work.server() as server, bare.bare_server() as (address, pid):
        job, units = submit(server, work.blobs, size), size * BLOB_BYTES / MB
        entrants = {
            "Feedline": feedline(server, job, units),
            SENT: feedline(server, job, units, direct=False),
            BARE: Entrant(partial(bare.messages, address), bare.MESSAGE_BYTES / MB, pid),
        }
        got = report.race(f"Rows of 100 KB, batch {size} (MB/s)", entrants)
    report.ratio("Against bare gRPC", got["Feedline"], [got[BARE]], 1.5)
    report.ratio("Sent, against bare gRPC", got[SENT], [got[BARE]], 0.6)


def scale(work: Workloads, report: Report) -> None:
    """More data, more sources, and a larger global batch."""
    size, units = 8, 8 * SEQ_LEN / 1e6
    more_data = work.token_files("large", [1e9 * share for share in SHARES])
    more_sources = work.token_files("many", [1e5] * 1000)
    with work.server() as server, work.server() as other:
        small, large = (
            submit(server, work.tokens, size, **PACK),
            submit(other, more_data, size, **PACK),
        )
        got = report.race(
            "Ten times the data (M tokens/s)",
            {
                "100 M tokens": feedline(server, small, units, fields=IDS),
                "1,000 M tokens": feedline(other, large, units, fields=IDS),
            },
        )
        report.ratio("Rate", got["1,000 M tokens"], [got["100 M tokens"]], 0.8)
        for name, each in zip(got, (server, other), strict=True):
            held = private_bytes(psutil.Process(each.process.pid))
            report.figure(f"The server's private memory with {name}", held / MB, "MB")
        many = submit(other, more_sources, size, **PACK)
        with Loader(other.address, many, observe=True, fields=IDS) as first:
            read_for(first, 10 * work.scale)  # The server opens each source once.
        wide = submit(server, work.tokens, 64 * size, **PACK)
        lone = {"rank": 5, "world_size": 64, "observe": True}
        got = report.race(
            "More sources, more ranks (M tokens/s)",
            {
                "3 sources": feedline(server, small, units, fields=IDS),
                "1,000 sources": feedline(other, many, units, fields=IDS),
                "One rank of 64": feedline(server, wide, units, fields=IDS, **lone),
            },
        )
    report.ratio("1,000 sources", got["1,000 sources"], [got["3 sources"]], 0.5)
    report.ratio("One rank of 64", got["One rank of 64"], [got["3 sources"]], 0.5)
