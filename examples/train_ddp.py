"""Train a tiny language model on a Feedline job, on any number of ranks.

    feedline serve examples/job.yaml
    torchrun --nproc-per-node 2 examples/train_ddp.py --steps 2000 --checkpoint tiny.pt

While it trains, change the mixture, or kill the server and start it again:

    curl -X PUT localhost:7471/v1/jobs/example/mixture -H 'Content-Type: application/json' \\
         -d '{"weights": {"docs": 1, "readme": 1}}'

Run it again with more steps and any number of ranks that divides the batch size, and it goes on
from the checkpoint with the same global batches. Without torchrun it trains in one process.
"""

import argparse
import hashlib
import json
import os
import signal
import sys
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from feedline import FeedlineError, Loader


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--address", default="localhost:7470", help="the server's gRPC address")
    add("--job", default="example", help="a job in a token mode")
    add("--vocab-size", type=int, default=258, help="258 for `bytes`, 50257 for GPT-2")
    add("--steps", type=int, default=200, help="the step to stop before")
    add("--checkpoint", type=Path, help="a file to save to, and to resume from if it exists")
    add("--every", type=int, default=50, help="the steps between reports and checkpoints")
    add("--record", type=Path, help="a folder for the hash of each row trained on, a file a rank")
    return parser.parse_args()


def train(loader: Loader, args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    bigrams = nn.Sequential(nn.Embedding(args.vocab_size, 16), nn.Linear(16, args.vocab_size))
    model = DistributedDataParallel(bigrams)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    parts = {"model": bigrams, "optimizer": optimizer, "loader": loader}
    if args.checkpoint and args.checkpoint.exists():
        for name, state in torch.load(args.checkpoint, weights_only=True).items():
            parts[name].load_state_dict(state)
        if dist.get_rank() == 0:
            print(f"resuming at step {loader.step}", flush=True)

    for batch in islice(loader, max(args.steps - loader.step, 0)):
        if (largest := int(batch["input_ids"].max())) >= args.vocab_size:
            sys.exit(f"error: the job has the token id {largest}. Pass a larger --vocab-size.")
        loss = next_token_loss(model, batch, loader.last.tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if args.record:
            record(args.record, loader.last.step, batch)
        if loader.step % args.every == 0:
            report(loader.step, loss.detach())
            save(args.checkpoint, parts)
    save(args.checkpoint, parts)


def next_token_loss(model: nn.Module, batch: dict[str, Tensor], tokens: int) -> Tensor:
    """Return a loss whose mean over the ranks is the step's loss a token, at any world size."""
    logits, labels = model(batch["input_ids"][:, :-1]), batch["labels"][:, 1:]
    total = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
    return total * dist.get_world_size() / max(tokens, 1)


def report(step: int, loss: Tensor) -> None:
    dist.all_reduce(loss)
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss / dist.get_world_size():.3f}", flush=True)


def save(checkpoint: Path | None, parts: dict) -> None:
    """Write one file for all ranks: the loader's state, like the model's, is the same on each."""
    if checkpoint and dist.get_rank() == 0:
        partial = checkpoint.with_name(f"{checkpoint.name}.partial")
        partial.parent.mkdir(parents=True, exist_ok=True)
        torch.save({name: part.state_dict() for name, part in parts.items()}, partial)
        partial.replace(checkpoint)


def record(folder: Path, step: int, batch: dict[str, Tensor]) -> None:
    rows = [hashlib.sha256(row.tobytes()).hexdigest() for row in batch["input_ids"].numpy()]
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f"rank{dist.get_rank()}.jsonl").open("a") as file:
        print(json.dumps({"step": step, "rows": rows}), file=file)


def main() -> None:
    args = parse_arguments()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # As `docker stop` sends it.
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    else:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        # The loader takes its rank and world size from torch.distributed. Without a checkpoint
        # the model is new, so the data starts at step 0 and not at the job's cursor.
        with Loader(args.address, args.job, start_step=0) as loader:
            train(loader, args)
    except FeedlineError as error:
        sys.exit(f"error: {error}")
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
