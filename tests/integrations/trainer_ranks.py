"""Launches of two gloo ranks. They fork from this process, so torch is imported once for all."""

import gc
import json
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import torch
from transformers import TrainerCallback

from feedline import Loader
from tests.integrations import trainer_parts as parts
from tests.support import free_port


class Kill(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            torch.distributed.barrier()
            os.kill(os.getpid(), signal.SIGKILL)


def run_rank(rank, port, plan, launch):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "OMP_NUM_THREADS": 1}
    os.environ.update({name: str(value) for name, value in place.items()})
    torch.set_num_threads(1)
    folder, job = Path(plan["folder"]), launch["job"]
    args = parts.arguments(
        folder / job, ranks=2, max_steps=12, save_strategy="steps", save_steps=2, ddp_backend="gloo"
    )
    trainer = parts.Recording(
        parts.tiny_model(dropout=0.3),
        args,
        loader=Loader(plan["address"], job),
        eval_loader=Loader(plan["address"], job, split="eval"),
        callbacks=[parts.Curriculum(plan["swaps"]), Kill(launch.get("kill"))],
        compute_metrics=lambda seen: {"rows": len(seen.label_ids)},
    )
    trainer.train(resume_from_checkpoint=launch.get("resume"))
    result = {"rows": trainer.rows, "weights": parts.weights(trainer.model)}
    result["metrics"] = trainer.evaluate()
    (folder / f"{job}-{rank}.json").write_text(json.dumps(result))
    torch.distributed.barrier()


def main(plan):
    gc.freeze()
    for launch in plan["launches"]:
        port, fork = free_port(), multiprocessing.get_context("fork")
        ranks = [fork.Process(target=run_rank, args=(n, port, plan, launch)) for n in range(2)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(60)
            rank.kill()
        codes = {rank.exitcode for rank in ranks}
        assert -signal.SIGKILL in codes if "kill" in launch else codes == {0}, (launch, codes)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
