"""Runs a function on several ranks. They are forked from one process that has done the imports."""

import multiprocessing
import os
import runpy
import sys
import traceback
from multiprocessing.connection import wait
from pathlib import Path

from tests.support import free_port

EXAMPLES = Path(__file__).parents[2] / "examples"

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "accelerate",
        "feedline.integrations.lightning",
        "pytest",
        "torch._dynamo",
        "torch.distributed.checkpoint",
        "torch.distributed.fsdp",
    ]
)


def launch(ranks, function, *arguments):
    """What `function` returns on each rank, under torchrun's variables. None for one that died."""
    port, processes, pipes, results = free_port(), [], {}, [None] * ranks
    try:
        for rank in range(ranks):
            ours, theirs = _context.Pipe(duplex=False)
            task = rank, ranks, port, theirs, function, arguments
            processes.append(_context.Process(target=_run, args=task))
            processes[-1].start()
            theirs.close()
            pipes[ours] = rank
        while pipes:
            ready = wait(list(pipes), timeout=120)
            assert ready, f"The ranks {list(pipes.values())} hang."
            with ready[0] as pipe:
                rank = pipes.pop(pipe)
                failure, results[rank] = _receive(pipe)
            assert not failure, f"Rank {rank} failed: {failure}"
        return results
    finally:
        for process in processes:
            process.kill()
            process.join()


def example(name, ranks, **options):
    """Run a script of examples/ with some options."""
    flags = [f"--{key}" if value is True else f"--{key}={value}" for key, value in options.items()]
    assert all(launch(ranks, _script, str(EXAMPLES / name), flags))


def text_job(service, **keys):
    """A job of the kind that the examples train on."""
    records = [{"text": f"{n} times {n} is {n * n}."} for n in range(100)]
    sources = {"a": {"path": service.records(records)}}
    return service.job(sources=sources, mode="pack", seq_len=16, tokenizer="bytes", **keys)


def _receive(pipe):
    try:
        return pipe.recv()
    except EOFError:
        return None, None


def _script(path, flags):
    sys.argv = [path, *flags]
    runpy.run_path(path, run_name="__main__")
    return True


def _run(rank, ranks, port, pipe, function, arguments):
    import torch

    torch.set_num_threads(1)
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "OMP_NUM_THREADS": 1}
    place["TORCHELASTIC_RUN_ID"] = "test"
    os.environ.update({name: str(value) for name, value in place.items()})
    try:
        pipe.send((None, function(*arguments)))
    except BaseException:
        pipe.send((traceback.format_exc(), None))
