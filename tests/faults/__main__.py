"""The soak: `python -m tests.faults --faults 200 --seed 1`."""

import argparse
import shutil
import signal
import sys
import tempfile
from functools import partial
from pathlib import Path

from tests.faults.promises import BrokenPromise
from tests.faults.trial import run_trial


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults", description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that no process is left behind.
    folder = Path(tempfile.mkdtemp(prefix="feedline-faults-"))
    try:
        print(run_trial(folder, options.faults, options.seed, tell=partial(print, flush=True)))
    except BrokenPromise as broken:
        sys.exit(f"{broken}\nThe servers' logs and the store are in {folder}.")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
