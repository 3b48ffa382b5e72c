"""A rank that trains nothing, to try a deployment with. It needs only the client and NumPy.

For each step it prints a line of JSON with a SHA-256 of each row, and the seconds it waited.
"""

import argparse
import hashlib
import json
import signal
import sys
import time
from pathlib import Path

from feedline import Loader


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", default="servers:7470")
    parser.add_argument("--job", default="sample")
    parser.add_argument("--rank", type=int, default=0)
    parser.add_argument("--world-size", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=0.05, help="the length of a step")
    parser.add_argument("--checkpoint", type=Path, help="saved to, and resumed from")
    parser.add_argument("--every", type=int, default=20, help="the steps between checkpoints")
    return parser.parse_args()


def train(loader: Loader, args: argparse.Namespace) -> None:
    if args.checkpoint and args.checkpoint.exists():
        loader.load_state_dict(json.loads(args.checkpoint.read_text()))
        print(f"resuming at step {loader.step}", file=sys.stderr)
    asked = time.monotonic()
    for batch in loader:
        rows = [hashlib.sha256(row.tobytes()).hexdigest() for row in batch["input_ids"]]
        waited = round(time.monotonic() - asked, 3)
        print(json.dumps({"step": loader.step - 1, "rows": rows, "waited": waited}), flush=True)
        if args.checkpoint and loader.step % args.every == 0:
            partial = args.checkpoint.with_suffix(f".{args.rank}.partial")
            partial.write_text(json.dumps(loader.state_dict()))
            partial.replace(args.checkpoint)
        time.sleep(args.seconds)
        asked = time.monotonic()


def main() -> None:
    args = parse_arguments()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    place = {"rank": args.rank, "world_size": args.world_size, "start_step": 0}
    with Loader(args.address, args.job, format="numpy", **place) as loader:
        train(loader, args)


if __name__ == "__main__":
    main()
