"""torchtitan's own Trainer on a job. It needs the environment that `make torchtitan` makes.

torchtitan is written for GPUs. Here its device is the CPU, with stand-in figures on memory,
and its debug Llama has plain causal attention, since FlexAttention has no backward pass on a CPU.
"""

from itertools import islice
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from torch.distributed.fsdp import FSDPModule

from feedline import InvalidError
from tests.integrations.launching import launch, text_job

SEQ_LEN = 16


def use_the_cpu():
    """This must come before any import of torchtitan."""
    patch("torch._utils._get_available_device_type", lambda: "cpu").start()
    vars(torch.cpu).update(
        get_device_name=lambda _: "CPU",
        get_device_properties=lambda _: SimpleNamespace(total_memory=1),
        memory_stats=lambda _: {},
        reset_peak_memory_stats=lambda: None,
        empty_cache=lambda: None,
    )
    # It gives a barrier the number of a GPU.
    patch("torchtitan.distributed.utils.set_pg_timeouts").start()
    from torchtitan.models.common.attention import ScaledDotProductAttention

    attention = ScaledDotProductAttention.Config()
    patch("torchtitan.models.llama3.get_attention_config", lambda _: attention).start()


def new_trainer(address, job, folder, steps, local_batch_size, stages=1):
    use_the_cpu()
    from tokenizers import Tokenizer, models
    from torchtitan.models.llama3.config_registry import llama3_debugmodel

    from feedline.integrations.torchtitan import FeedlineDataLoader

    assets = folder / f"assets-{torch.multiprocessing.current_process().pid}"
    assets.mkdir()
    Tokenizer(models.BPE()).save(str(assets / "tokenizer.json"))
    config = llama3_debugmodel()
    config.dataloader = FeedlineDataLoader.Config(address=address, job=job)
    config.dump_folder, config.hf_assets_path = str(folder), str(assets)
    config.checkpoint.enable = config.training.disable_cuda_graphs = True
    config.parallelism.pipeline_parallel_degree = stages
    config.parallelism.spmd_backend = "partial_dtensor"  # The default fails on this torch.
    config.parallelism.pipeline_parallel_schedule = "GPipe"
    training = config.training
    training.steps, training.seq_len, training.mixed_precision_param = steps, SEQ_LEN, "float32"
    training.global_batch_size, training.local_batch_size = 4, local_batch_size
    trainer = config.build()
    for module in trainer.model_parts[0].modules():
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # gloo has no other that would do.
    return trainer


def train(*arguments):
    """Return the micro-batches that this process trained on."""
    trainer, seen = new_trainer(*arguments), []
    process = trainer.post_dataloading_process

    def record(inputs, labels):
        seen.append(as_lists(inputs, labels))
        return process(inputs, labels)

    trainer.post_dataloading_process = record
    trainer.train()
    trainer.close()
    return seen


def read_in_a_pipeline(*arguments):
    """Return two steps' micro-batches. torchtitan's pipeline schedules do not run on this torch."""
    trainer = new_trainer(*arguments, stages=3)
    return [as_lists(*batch) for batch in islice(trainer.batch_generator(trainer.dataloader), 8)]


def as_lists(inputs, labels):
    return [each.tolist() for each in (inputs["input"], inputs["positions"], labels)]


def rows_of(micro_batches):
    return [row for micro_batch in micro_batches for row in zip(*micro_batch, strict=True)]


def replay(service, job, steps, **place):
    keys = "input_ids", "position_ids", "labels"
    with service.loader(job, start_step=steps.start, observe=True, shift=True, **place) as loader:
        return rows_of([b[key].tolist() for key in keys] for b in islice(loader, len(steps)))


def test_two_ranks_then_a_resume_on_one_train_on_the_batches_of_a_replay(service, tmp_path):
    job = text_job(service, batch_size=4)
    for rank, seen in enumerate(launch(2, train, service.address, job, tmp_path, 2, 1)):
        assert rows_of(seen) == replay(service, job, range(2), rank=rank, world_size=2)
    [seen] = launch(1, train, service.address, job, tmp_path, 4, 2)
    assert rows_of(seen) == replay(service, job, range(2, 4))


def test_every_pipeline_stage_gets_the_batches(service, tmp_path):
    job = text_job(service, batch_size=4)
    for seen in launch(3, read_in_a_pipeline, service.address, job, tmp_path, 2, 4):
        assert rows_of(seen) == replay(service, job, range(2))


def refusals(address, jobs):
    from feedline.integrations.torchtitan import FeedlineDataLoader

    for job, advice in jobs.items():
        config = FeedlineDataLoader.Config(address=address, job=job)
        loader = config.build(dp_world_size=1, dp_rank=0, seq_len=SEQ_LEN, local_batch_size=2)
        with pytest.raises(InvalidError, match=advice):
            next(iter(loader))
    return True


def test_a_job_with_other_batches_is_refused_before_the_first_step(service, tmp_path):
    with pytest.raises(AssertionError, match="has 8 rows at step 0, but torchtitan expects 4"):
        launch(1, train, service.address, text_job(service, batch_size=8), tmp_path, 2, 2)
    jobs = {
        service.job(): "Give it `mode: pack`",
        text_job(service, batch_size=3): "local_batch_size that divides 3",
    }
    assert launch(1, refusals, service.address, jobs)
