"""A data iterator for Megatron-LM. Run as a script, it shows what the first micro-batch holds.

feedline serve examples/job.yaml
python examples/megatron_data.py

In pretrain_gpt.py, pass `--dataloader-type external --eval-iters 0`, and provide it like this:

    def train_valid_test_datasets_provider(_):
        args = get_args()
        loader = Loader(
            ADDRESS, JOB, shift=True, start_step=args.iteration,
            rank=mpu.get_data_parallel_rank(), world_size=mpu.get_data_parallel_world_size(),
        )
        sizes = args.micro_batch_size, args.global_batch_size, args.seq_length
        return data_iterator(loader, *sizes), None, None

Megatron's iteration N is then the job's step N, so its checkpoints need nothing of the loader.
"""

import argparse
from collections.abc import Iterator

import torch
from torch import Tensor

from feedline import Loader


def data_iterator(
    loader: Loader, micro_batch_size: int, global_batch_size: int, seq_length: int
) -> Iterator[dict[str, Tensor]]:
    """Yield the dicts that Megatron's `get_batch` reads, from a packed job with `shift=True`."""
    loader.micro_batches = global_batch_size // (micro_batch_size * loader.world_size)
    loader.limit_shapes(
        batch_size=global_batch_size,
        seq_len=seq_length,
        reason="Megatron takes those from --global-batch-size and --seq-length.",
    )
    for batch in loader:
        labels, positions = batch["labels"], batch["position_ids"]
        yield {
            "tokens": batch["input_ids"],
            "labels": labels.clamp(min=0),  # Megatron goes by loss_mask, and wants real ids here.
            "loss_mask": (labels >= 0).float(),
            "position_ids": positions,
            "attention_mask": document_mask(positions),
        }


def document_mask(positions: Tensor) -> Tensor:
    """Return [rows, 1, query, key]: True where a key is later, or in another document."""
    columns = torch.arange(positions.shape[1])
    distance = columns[:, None] - columns
    return ((distance < 0) | (distance > positions[..., None]))[:, None]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", default="localhost:7470", help="the server's gRPC address")
    parser.add_argument("--job", default="example", help="a job in mode `pack` or `binpack`")
    parser.add_argument("--micro-batch-size", type=int, default=4)
    parser.add_argument("--global-batch-size", type=int, default=16)
    parser.add_argument("--seq-length", type=int, default=128)
    args = parser.parse_args()

    sizes = args.micro_batch_size, args.global_batch_size, args.seq_length
    with Loader(args.address, args.job, shift=True, start_step=0, observe=True) as loader:
        for name, value in next(data_iterator(loader, *sizes)).items():
            print(f"{name}: {value.dtype} {list(value.shape)}")


if __name__ == "__main__":
    main()
