"""Runs the sections that are asked for, or all."""

import argparse
import os
import tempfile
from pathlib import Path

from benchmarks.prepare import prepare
from benchmarks.throughput import balance, chart, cold, images, rates, trainers, watched
from benchmarks.throughput.report import Report
from benchmarks.throughput.workloads import Workloads
from tests.support.redis_server import RedisServer

SECTIONS = {
    section.__name__: section
    for section in (
        prepare,
        *(rates.tokens, rates.rows, rates.blobs, rates.scale),
        balance.balance,
        images.images,
        cold.cold,
        *(trainers.paced, trainers.crowd, trainers.footprint, watched.watched),
    )
}


def main() -> None:
    """Print each section's figures."""
    parser = argparse.ArgumentParser("python -m benchmarks.throughput", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1, help="the length of one turn")
    parser.add_argument("--scale", type=float, default=1, help="less data, for a quick trial")
    parser.add_argument("--chart", type=Path, help="where to write an SVG")
    given = parser.parse_args()
    # The peers would call home.
    os.environ.update(HF_UPDATE_DOWNLOAD_COUNTS="0", LITDATA_DISABLE_VERSION_CHECK="1")
    report = Report(given.rounds, given.seconds)
    with tempfile.TemporaryDirectory() as folder, RedisServer(folder) as redis:
        work = Workloads(Path(folder), redis.url, given.scale)
        for name in given.only:
            SECTIONS[name](work, report)
    if given.chart:
        chart.draw(report.races, given.chart)


if __name__ == "__main__":
    main()
