"""accelerate needs no adapter: the loader is registered for checkpointing, as in the example."""

import pytest
import torch
from safetensors.torch import load_file

from feedline import Loader
from tests.integrations.launching import example, launch, text_job
from tests.support.servers import replay, take


@pytest.fixture
def train(service, tmp_path):
    """Runs the example, which has dropout and accumulation, and returns its checkpoint's folder."""
    options = {"address": service.address, "job": text_job(service, steps_per_epoch=4)}

    def run(name, ranks, steps, **more):
        folder = tmp_path / name
        example("train_accelerate.py", ranks, steps=steps, checkpoint=folder, **options, **more)
        return folder

    return run


def test_exact_resume_mid_epoch_and_at_its_end_gives_identical_weights(train):
    whole = train("whole", 2, 7)
    *_, parts = (train("parts", 2, steps) for steps in (3, 4, 7))
    weights = [load_file(folder / "model.safetensors") for folder in (whole, parts)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_resume_on_one_rank_with_more_accumulation_keeps_steps_whole(train):
    train("run", 2, 3)
    folder = train("run", 1, 6, accumulate=4)
    assert torch.load(folder / "custom_checkpoint_0.pkl")["step"] == 6
    assert torch.load(folder / "optimizer.bin")["state"][0]["step"] == 6


def read_save_and_load(address, job, folder):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    accelerator.save_state(folder / "without")
    with accelerator.prepare(Loader(address, job, start_step=0)) as loader:
        accelerator.register_for_checkpointing(loader)
        first = take(loader, 2)
        accelerator.save_state(folder / "with")
        take(loader, 2)
        accelerator.wait_for_everyone()
        with pytest.raises(RuntimeError, match="custom checkpoints"):
            accelerator.load_state(folder / "without")
        accelerator.load_state(folder / "with")
        return first + take(loader, 2)


def test_prepare_does_not_shard_again_and_rank_zeros_state_serves_every_rank(service, tmp_path):
    job = service.job()
    left, right = launch(2, read_save_and_load, service.address, job, tmp_path)
    assert [a + b for a, b in zip(left, right, strict=True)] == replay(service.address, job, 4)
