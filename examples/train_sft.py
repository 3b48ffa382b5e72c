"""Fine-tune a chat model with trl's SFTTrainer, and evaluate it on held-out chats.

    python examples/train_sft.py chats.jsonl --output-dir tuned

Each record has `messages`, a list of {"role": ..., "content": ...}. The server runs inside this
process: it applies the model's chat template, labels the assistant's turns and packs the chats.
"""

import argparse
from pathlib import Path

import torch
from trl import SFTConfig, SFTTrainer

from feedline import Loader
from feedline.integrations.transformers import FeedlineTrainerMixin
from feedline_server import embedded


class FeedlineSFTTrainer(FeedlineTrainerMixin, SFTTrainer):
    pass


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("chats", type=Path, help="a file of records with `messages`")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seq-len", type=int, default=512)
    parser.add_argument("--output-dir", type=Path, required=True, help="a folder for checkpoints")
    options = parser.parse_args()

    job = {
        "name": "sft",
        "batch_size": 4,
        "mode": "binpack",
        "repack": True,
        "seq_len": options.seq_len,
        "tokenizer": options.model,
        "epochs": 1,
        "eval_fraction": 0.1,
        "sources": {"chats": {"path": str(options.chats.resolve()), "messages": "messages"}},
    }
    args = SFTConfig(
        options.output_dir,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        per_device_eval_batch_size=2,
        eval_strategy="epoch",
        save_strategy="epoch",
        bf16=torch.cuda.is_available(),
        use_cpu=not torch.cuda.is_available(),
    )
    with (
        embedded(job, store=None, cache=options.output_dir / "cache") as server,
        Loader(server.address, "sft") as loader,
        Loader(server.address, "sft", split="eval") as held_out,
    ):
        FeedlineSFTTrainer(options.model, args, loader=loader, eval_loader=held_out).train()


if __name__ == "__main__":
    main()
