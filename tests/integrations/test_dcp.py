"""The loader as a Stateful of torch.distributed.checkpoint."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from feedline import Loader
from tests.integrations.launching import example, launch, text_job
from tests.support.servers import replay


def train(address, job, steps, load=None, save=None):
    """Return the rows trained on, and the weights of a model with dropout."""
    import torch.distributed.checkpoint as dcp

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(1, 16), nn.Dropout(0.5), nn.Linear(16, 1))
    model, rows = nn.parallel.DistributedDataParallel(net), []
    optimizer, random = torch.optim.SGD(net.parameters(), lr=0.01), f"random{dist.get_rank()}"
    with Loader(address, job, start_step=0) as loader:
        assert isinstance(loader, dcp.stateful.Stateful)
        state = {"model": net, "loader": loader, random: torch.get_rng_state()}
        if load:
            dcp.load(state, checkpoint_id=load)
            torch.set_rng_state(state[random])
        while loader.step < steps:
            rows.append(next(loader)["id"])
            model(torch.tensor([[int(row[1:]) / 40] for row in rows[-1]])).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if loader.step == 2:
                loader.change(weights={"a": 1, "b": 3})
        if save:
            dcp.save(state | {random: torch.get_rng_state()}, checkpoint_id=save)
    dist.barrier()
    return rows, [each.tolist() for each in net.parameters()]


@pytest.fixture(scope="module")
def saved(service, tmp_path_factory):
    """A job, and a checkpoint that two ranks made at its step 3."""
    job, folder = service.job(), tmp_path_factory.mktemp("dcp")
    launch(2, train, service.address, job, 3, None, folder)
    return job, folder


def test_exact_resume_ends_with_identical_weights(service, saved):
    job, folder = saved
    whole = launch(2, train, service.address, job, 6)
    resumed = launch(2, train, service.address, job, 6, folder)
    assert resumed == [(rows[3:], weights) for rows, weights in whole]


def test_a_checkpoint_loads_at_another_world_size(service, saved):
    job, folder = saved
    [(rows, _)] = launch(1, train, service.address, job, 6, folder)
    assert rows == replay(service.address, job, 3, start=3)


def test_the_mesh_example_resumes_on_another_mesh(service, tmp_path):
    job = text_job(service)
    options = {"address": service.address, "job": job, "checkpoint": tmp_path / "run"}
    example("train_mesh.py", 4, steps=3, broadcast=True, **options)
    assert service.status(job)["cursor"] == 3
    example("train_mesh.py", 2, steps=5, **options)
    assert service.status(job)["cursor"] == 5
