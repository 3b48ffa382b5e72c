"""The long fault test: a trial for each of several seeds, side by side."""

import argparse
import logging
import math
import multiprocessing
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from functools import partial
from pathlib import Path

from tests.faults.cluster import JOBS, Setup
from tests.faults.forks import ROOT
from tests.faults.promises import BrokenPromise
from tests.faults.release import RELEASE, has_release
from tests.faults.trial import FAULTS, faults_for, run_trial

_REPLICAS = "plain", "grouped", "released"
_IN_TURN = ("plain", "grouped") * 3 + ("grouped", "released")
_JOBS_IN_TURN = "pack", "rows", "fixed"


def _parse():
    parser = argparse.ArgumentParser(prog="python -m tests.faults", description=__doc__)
    add = parser.add_argument
    add("--faults", type=int, default=200, help="how many, over all seeds")
    add("--seed", type=int, default=0, help="the first seed")
    add("--seeds", type=int, default=1, help="how many trials")
    add("--at-once", type=int, default=12, help="how many trials run side by side")
    add("--minutes", type=float, default=math.inf, help="deal no more faults after this long")
    add("--only", nargs="+", choices=FAULTS, metavar="FAULT", help=f"of {', '.join(FAULTS)}")
    add(
        "--replicas",
        choices=_REPLICAS,
        help="grouped stores runs as large ones are; released puts a replica of the last release "
        "beside a current one. Default: by the seed",
    )
    add(
        "--job",
        choices=JOBS,
        help="pack changes its batch size and seq_len, rows its batch size, and fixed neither, so "
        "only that meets the last release. Default: by the seed",
    )
    add("--tree", type=Path, default=ROOT, help="another checkout, to run the servers from")
    options = parser.parse_args()
    options.tree = options.tree.resolve()
    if not (options.tree / "server" / "feedline_server").is_dir():
        parser.error(f"--tree: {options.tree} is no checkout of Feedline.")
    if _needs_release(options) and options.job not in (None, "fixed"):
        parser.error("the last release cannot follow a new shape. Use --job fixed.")
    if not has_release():
        lack = f"git or the commit {RELEASE} is missing"
        if _needs_release(options):
            parser.error(f"{lack}, so the release cannot be run.")
        print(f"WARNING: {lack}, so released clients and replicas are LEFT OUT.")
    return options


def _needs_release(options):
    return options.replicas == "released" or "released_client" in (options.only or ())


def _job(options, replicas, seed):
    if replicas == "released" or _needs_release(options):
        return "fixed"
    return options.job or _JOBS_IN_TURN[seed % len(_JOBS_IN_TURN)]


def _replicas(options, seed):
    if options.replicas or options.tree != ROOT:
        return options.replicas or "plain"
    turn = _IN_TURN[seed % len(_IN_TURN)]
    fits = has_release() and not options.only and options.job in (None, "fixed")
    return "plain" if turn == "released" and not fits else turn


def _trial(options, deadline, index):
    """Run in a process of its own. Return what was survived, or None after a failure."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that no process is left behind.
    logging.getLogger("feedline").setLevel(logging.ERROR)  # A replay repeats every warning.
    seed, count = options.seed + index, len(range(index, options.faults, options.seeds))
    replicas = _replicas(options, seed)
    job = _job(options, replicas, seed)
    setup = Setup(options.tree, replicas == "grouped", replicas == "released", job)
    kinds = options.only or faults_for(setup)
    folder, started = Path(tempfile.mkdtemp(prefix="feedline-faults-")), time.monotonic()

    def tell(news):
        seconds = time.monotonic() - started
        print(f"{seconds:4.0f} s, seed {seed} ({replicas}, {job}): {news}", flush=True)

    try:
        totals = run_trial(folder, setup, kinds, count, seed, deadline=deadline, tell=tell)
    except Exception as error:
        cause = error if isinstance(error, BrokenPromise) else traceback.format_exc()
        tell(f"FAILED. {cause}\nThe servers' logs and the store are in {folder}.")
        return None
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    shutil.rmtree(folder)
    tell(f"All promises held: {dict(totals)}")
    return totals


def main():
    options, started = _parse(), time.monotonic()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with multiprocessing.get_context("spawn").Pool(min(options.at_once, options.seeds)) as pool:
        trial = partial(_trial, options, started + 60 * options.minutes)
        results = pool.map(trial, range(options.seeds), chunksize=1)
    totals = sum(filter(None, results), Counter())
    summary = (
        f"{totals['faults']:,} faults, {totals['changes']:,} changes, {totals['launches']:,} "
        f"launches and {totals['steps']:,} steps, with {totals['errors']:,} errors that named "
        f"their cause and {totals['restores']:,} restores, in {time.monotonic() - started:.0f} s. "
        f"Of the changes, {', '.join(f'{totals[key]:,} had {key}' for key in JOBS['pack'])}."
    )
    if failed := [options.seed + index for index, result in enumerate(results) if result is None]:
        sys.exit(f"FAILED with the seeds {failed}. The others held over {summary}")
    print(f"All promises held with {options.seeds} seed(s), over {summary}")
