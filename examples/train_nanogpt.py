"""A nanoGPT-style loop, with a loader in place of `get_batch`. Run it again and it goes on.

feedline serve examples/job.yaml
python examples/train_nanogpt.py --steps 200

It follows a change of `batch_size` by accumulating more micro-batches, and one of `seq_len` too.
"""

import argparse
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from feedline import Loader

VOCABULARY, WIDTH, HEADS = 258, 32, 2


class GPT(nn.Module):
    """One block, in which a token sees only the earlier ones of its own document."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.block = nn.TransformerEncoderLayer(
            WIDTH, HEADS, 4 * WIDTH, dropout=0, batch_first=True, norm_first=True
        )

    def forward(self, ids: Tensor, positions: Tensor) -> Tensor:
        angles = positions[..., None] * torch.logspace(0, -4, WIDTH // 2)  # These suit any length.
        hidden = self.embedding(ids) + torch.cat([angles.sin(), angles.cos()], dim=-1)
        columns = torch.arange(ids.shape[1])
        distance = columns[:, None] - columns
        unseen = (distance < 0) | (distance > positions[..., None])
        return self.head(self.block(hidden, unseen.repeat_interleave(HEADS, dim=0)))


def train(loader: Loader, steps: int, micro_batch_size: int, checkpoint: Path) -> None:
    torch.manual_seed(0)
    model = GPT()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if checkpoint.exists():
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)

    for batch in islice(loader, max(steps - loader.step, 0)):
        step_loss, columns = 0.0, (batch[key] for key in ("input_ids", "position_ids", "labels"))
        for x, positions, y in zip(*(c.split(micro_batch_size) for c in columns), strict=True):
            logits = model(x, positions).flatten(0, 1)
            loss = functional.cross_entropy(logits, y.flatten(), reduction="sum")
            (loss := loss / max(loader.last.tokens, 1)).backward()
            step_loss += loss.item()
        optimizer.step()
        optimizer.zero_grad()
        if loader.step % 50 == 0:
            print(f"step {loader.step}: loss {step_loss:.3f}", flush=True)
    checkpoint.parent.mkdir(parents=True, exist_ok=True)
    torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", default="localhost:7470", help="the server's gRPC address")
    parser.add_argument("--job", default="example", help="a packed job with the `bytes` tokenizer")
    parser.add_argument("--steps", type=int, default=200, help="the step to stop before")
    parser.add_argument("--micro-batch-size", type=int, default=4, help="rows in a forward pass")
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoints/nanogpt.pt"))
    args = parser.parse_args()

    with Loader(args.address, args.job, start_step=0, shift=True) as loader:
        train(loader, args.steps, args.micro_batch_size, args.checkpoint)


if __name__ == "__main__":
    main()
