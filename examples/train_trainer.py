"""Train a tiny language model with Hugging Face's Trainer, and reweight the data from a callback.

    feedline serve examples/job.yaml
    torchrun --nproc-per-node 2 examples/train_trainer.py --output-dir tiny

Kill it and run it again, on any number of ranks that divides 8: it goes on from its last
checkpoint with the same global batches.
"""

import argparse
import os
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM, TrainerCallback, TrainingArguments, set_seed

from feedline import Loader
from feedline.integrations.transformers import FeedlineTrainer


class EvenOutHalfway(TrainerCallback):
    def on_step_end(self, args, state, control, train_dataloader, **_):
        if state.global_step == state.max_steps // 2:
            loader = train_dataloader.loader
            loader.change(weights=dict.fromkeys(loader.outlook().shares, 1))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--address", default="localhost:7470", help="the server's gRPC address")
    parser.add_argument("--job", default="example", help="16 rows a step, `bytes` as tokenizer")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--output-dir", type=Path, required=True, help="a folder for checkpoints")
    options = parser.parse_args()

    set_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=258, num_hidden_layers=2, **shape))
    args = TrainingArguments(
        options.output_dir,
        max_steps=options.steps,
        per_device_train_batch_size=8 // int(os.environ.get("WORLD_SIZE", "1")),
        gradient_accumulation_steps=2,
        learning_rate=1e-2,
        logging_steps=0.1,
        save_steps=0.25,
        use_cpu=not torch.cuda.is_available(),
    )
    with Loader(options.address, options.job) as loader:
        trainer = FeedlineTrainer(model, args, loader=loader, callbacks=[EvenOutHalfway()])
        trainer.train(resume_from_checkpoint=any(options.output_dir.glob("checkpoint-*")))


if __name__ == "__main__":
    main()
