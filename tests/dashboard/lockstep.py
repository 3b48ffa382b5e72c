"""Ranks in processes of their own, which meet in an all-reduce at every step.

Its arguments are the server's address, the job, the world size and a folder. The file `slow` there
names a rank and a place in the step, and that rank then takes ten times as long there.
"""

import multiprocessing
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from feedline import Loader

STEP = 0.02


def train(rank, address, job, world_size, folder):
    def work(place, usual=0.0):
        is_slow = (folder / "slow").read_text() == f"{rank} {place}"
        time.sleep(10 * STEP if is_slow else usual)

    def transform(batch, _):
        work("data")
        return batch

    store = f"file://{folder}/group"
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=world_size)
    for _ in Loader(address, job, format="numpy", transform=transform):
        work("before", STEP)
        dist.all_reduce(torch.zeros(1))
        work("after")


if __name__ == "__main__":
    address, job, world_size, folder = sys.argv[1:]
    arguments = address, job, int(world_size), Path(folder)
    for rank in range(int(world_size)):
        fork = multiprocessing.get_context("fork")  # So torch is imported once.
        fork.Process(target=train, args=(rank, *arguments), daemon=True).start()
    sys.stdin.read()
