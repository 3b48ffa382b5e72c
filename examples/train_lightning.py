"""Train a tiny language model with Lightning. Run it again, and it goes on from its checkpoint.

feedline serve examples/job.yaml
python examples/train_lightning.py --devices 2 --steps 200
"""

import argparse
from pathlib import Path

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor, nn

from feedline import Loader
from feedline.integrations.lightning import FeedlineDataModule


class Bigrams(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Embedding(258, 16), nn.Dropout(0.1), nn.Linear(16, 258))

    def training_step(self, batch: dict[str, Tensor], index: int) -> Tensor:
        # Lightning saves no random state. Seeding by position makes dropout resume exactly.
        torch.manual_seed(hash((self.global_step, index, self.global_rank)))
        logits, labels = self.net(batch["input_ids"][:, :-1]), batch["labels"][:, 1:]
        return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", default="localhost:7470", help="the server's gRPC address")
    parser.add_argument("--job", default="example", help="a job with the `bytes` tokenizer")
    parser.add_argument("--steps", type=int, default=200, help="the step to stop before")
    parser.add_argument("--devices", type=int, default=1, help="the number of processes")
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoints/lightning"))
    args = parser.parse_args()

    torch.manual_seed(0)
    saver = ModelCheckpoint(
        args.checkpoint, "last", every_n_train_steps=5, enable_version_counter=False
    )
    trainer = Trainer(
        accelerator="cpu",
        devices=args.devices,
        max_steps=args.steps,
        accumulate_grad_batches=2,
        callbacks=[saver],
        logger=False,
    )
    last = args.checkpoint / "last.ckpt"
    with Loader(args.address, args.job, start_step=0) as loader:
        data = FeedlineDataModule(loader)
        trainer.fit(Bigrams(), data, ckpt_path=last if last.exists() else None)


if __name__ == "__main__":
    main()
