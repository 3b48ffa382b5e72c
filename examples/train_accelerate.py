"""Train a tiny language model with accelerate. Run it again, and it goes on from its checkpoint.

feedline serve examples/job.yaml
torchrun --nproc-per-node 2 examples/train_accelerate.py --steps 200
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import nn

from feedline import Loader


def train(accelerator: Accelerator, loader: Loader, steps: int, checkpoint: Path) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(258, 16), nn.Dropout(0.1), nn.Linear(16, 258))
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-2))
    torch.manual_seed(accelerator.process_index)
    accelerator.register_for_checkpointing(loader)
    if checkpoint.exists():
        accelerator.load_state(checkpoint)
        accelerator.step = 0  # It counts micro-batches, and a step may now have more or fewer.

    while loader.step < steps and (batch := next(loader, None)):
        with accelerator.accumulate(model):
            logits, labels = model(batch["input_ids"][:, :-1]), batch["labels"][:, 1:]
            loss = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients and (loader.step % 50 == 0 or loader.step == steps):
            accelerator.print(f"step {loader.step}: loss {loss.item():.3f}")
            accelerator.save_state(checkpoint)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", default="localhost:7470", help="the server's gRPC address")
    parser.add_argument("--job", default="example", help="a job with the `bytes` tokenizer")
    parser.add_argument("--steps", type=int, default=200, help="the step to stop before")
    parser.add_argument("--accumulate", type=int, default=2, help="the micro-batches in a step")
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoints/accelerate"))
    args = parser.parse_args()

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=args.accumulate)
    with Loader(
        args.address,
        args.job,
        start_step=0,
        micro_batches=accelerator.gradient_accumulation_steps,
        device=accelerator.device,
    ) as loader:
        train(accelerator, loader, args.steps, args.checkpoint)
    accelerator.end_training()


if __name__ == "__main__":
    main()
