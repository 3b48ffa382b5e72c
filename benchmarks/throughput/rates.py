"""One reader that takes batches as fast as they come."""

from functools import partial
from typing import Any

import psutil

from benchmarks.prepare import MB, private_bytes
from benchmarks.throughput import bare, peers
from benchmarks.throughput.race import Entrant
from benchmarks.throughput.report import Report
from benchmarks.throughput.workloads import BLOB_BYTES, PACK, SEQ_LEN, SHARES, Workloads, submit
from feedline import Loader
from tests.support.service import Service

PEERS = {"Grain": peers.grain, "datasets": peers.datasets_loader, "LitData": peers.litdata}
LABELLED, BY_HAND = "Feedline, labels and positions", "datasets, in memory by hand"
NUMPY, BARE = "Limit: NumPy loop", "Limit: bare gRPC"
IDS = ["input_ids"]


def feedline(server: Service, job: str, units: float, **options: Any) -> Entrant:
    """Return a reader with default settings."""
    return Entrant(partial(Loader, server.address, job, **options), units, server.process.pid)


def tokens(work: Workloads, report: Report) -> None:
    """Workload T."""
    with work.server() as server, bare.bare_server() as (address, pid):
        for size in (8, 64):
            units = size * SEQ_LEN / 1e6
            real = submit(server, work.documents, size, tokenizer="bytes", **PACK)
            others = PEERS | {BY_HAND: peers.datasets_by_hand, NUMPY: peers.numpy_loop}
            entrants = {
                "Feedline": feedline(
                    server, submit(server, work.tokens, size, **PACK), units, fields=IDS
                ),
                LABELLED: feedline(server, real, units),
                **{n: Entrant(partial(f, work.tokens, size), units) for n, f in others.items()},
                BARE: Entrant(partial(bare.messages, address), bare.MESSAGE_BYTES / 2e6, pid),
            }
            got = report.race(f"Tokens, batch {size} (M tokens/s)", entrants)
            ours, loaders = got["Feedline"], [got[name] for name in PEERS]
            report.ratio("Against the fastest loader", ours, loaders, 2)
            report.ratio("Against slicing by hand", ours, [got[BY_HAND]], 1.5 if size == 8 else 1)
            report.ratio("With labels, against ids alone", got[LABELLED], [ours], 0.5)
            report.ratio("With labels, against the fastest loader", got[LABELLED], loaders, 1)


def rows(work: Workloads, report: Report) -> None:
    """Workload R."""
    size = 64
    loaders = PEERS | {"Grain, 2 workers": partial(peers.grain, workers=2)}
    others, units = loaders | {NUMPY: peers.numpy_loop}, size / 1e3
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
        entrants = {
            "Feedline": feedline(server, submit(server, work.blobs, size), size * BLOB_BYTES / MB),
            BARE: Entrant(partial(bare.messages, address), bare.MESSAGE_BYTES / MB, pid),
        }
        got = report.race(f"Rows of 100 KB, batch {size} (MB/s)", entrants)
    report.ratio("Against bare gRPC", got["Feedline"], [got[BARE]], 0.6)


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
        many = submit(server, more_sources, size, **PACK)
        wide = submit(server, work.tokens, 64 * size, **PACK)
        lone = {"rank": 5, "world_size": 64, "observe": True}
        got = report.race(
            "More sources, more ranks (M tokens/s)",
            {
                "3 sources": feedline(server, small, units, fields=IDS),
                "1,000 sources": feedline(server, many, units, fields=IDS),
                "One rank of 64": feedline(server, wide, units, fields=IDS, **lone),
            },
        )
    report.ratio("1,000 sources", got["1,000 sources"], [got["3 sources"]], 0.5)
    report.ratio("One rank of 64", got["One rank of 64"], [got["3 sources"]], 0.5)
