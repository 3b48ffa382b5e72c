"""Loader.from_mesh on gloo processes, with and without broadcast."""

import os
import signal
from itertools import islice

import httpx
import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from feedline import ConflictError, FeedlineError, InvalidError, Loader, UnavailableError
from tests.integrations.launching import launch, text_job
from tests.support.servers import replay

# Each process's data rank, or None for an inner stage.
LAYOUTS = {
    "tensor": ({"dp": 2, "tp": 2}, [0, 0, 1, 1]),
    "pipeline": ({"pp": 2, "dp": 2}, [0, 1, 0, 1]),
    "inner stage": ({"dp": 1, "pp": 3}, [0, None, 0]),
    "inner stage with peers": ({"pp": 3, "tp": 2}, [0, 0, None, None, 0, 0]),
    "hybrid": ({"dp_replicate": 2, "dp_shard": 2}, [0, 1, 2, 3]),
}


def new_mesh(**shape):
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    return init_device_mesh("cpu", tuple(shape.values()), mesh_dim_names=tuple(shape))


def in_step(batches):
    """The ids of each batch, or None for an empty one, with the collective of a training step."""
    return [(dist.barrier(), batch["id"] if batch else None)[1] for batch in batches]


def error_of(call, *arguments, **options):
    with pytest.raises(FeedlineError) as caught:
        call(*arguments, **options)
    return type(caught.value).__name__, str(caught.value)


def whole_life(address, job, shape, broadcast):
    mesh, seen = new_mesh(**shape), {}
    with Loader.from_mesh(address, job, mesh, broadcast=broadcast) as loader:
        seen["rows"] = in_step(islice(loader, 3))
        seen["bad change"] = error_of(loader.change, weights={"nowhere": 1})
        dist.barrier()
        seen["change"] = loader.change(weights={"a": 0, "b": 1})["step"]
        seen["state"] = loader.state_dict()
        seen["rows"] += in_step(loader)
        dist.barrier()
        loader.load_state_dict(seen["state"])
        seen["again"] = in_step(loader)
    dist.barrier()
    with Loader.from_mesh(address, job, mesh, broadcast=broadcast) as loader:
        seen["ended"] = error_of(next, loader)
    with Loader.from_mesh(address, "absent", mesh, broadcast=broadcast) as loader:
        seen["absent"] = error_of(next, loader)
    dist.barrier()
    return seen


def both_ways(address, jobs, shape):
    return [whole_life(address, job, shape, bool(way)) for way, job in enumerate(jobs)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_lockstep_peers_share_batches_changes_state_errors_and_the_end(service, layout):
    shape, ranks = LAYOUTS[layout]
    jobs, size = [service.job(steps=6), service.job(steps=6)], 8 // (ranks[-1] + 1)
    results = launch(len(ranks), both_ways, service.address, jobs, shape)
    for job, processes in zip(jobs, zip(*results, strict=True), strict=True):
        batches = replay(service.address, job, 6)
        assert {row[0] for batch in batches[3:] for row in batch} == {"b"}
        for rank, seen in zip(ranks, processes, strict=True):
            own = [None if rank is None else rows[rank * size :][:size] for rows in batches]
            assert (seen["rows"], seen["again"]) == (own, own[3:])
            assert seen["state"] == processes[0]["state"]
            assert seen["change"] == seen["state"]["step"] == 3
            assert "nowhere" in seen["bad change"][1]
            assert (seen["ended"][0], seen["absent"][0]) == ("ConflictError", "NotFoundError")
        assert service.status(job)["cursor"] == 6


def noise(batch, generator):
    return batch | {"noise": generator.random(2)}


def tokens_both_ways(address, job):
    mesh, passes = new_mesh(dp=1, tp=2), []
    options = {"micro_batches": 2, "flatten": True, "transform": noise, "device": "cpu"}
    for broadcast in (False, True):
        seen = []
        for where in ({"start_step": 0}, {"split": "eval"}):
            with Loader.from_mesh(
                address, job, mesh, broadcast=broadcast, **where, **options
            ) as loader:
                for _ in range(2):
                    for batch in loader.epoch():
                        last = loader.last
                        arrays = batch["input_ids"], batch["noise"], last.valid
                        seen.append([last.step, last.sources, *(a.tolist() for a in arrays)])
            dist.barrier()
        passes.append(seen)
    return passes


def test_broadcast_changes_nothing_in_tokens_transforms_or_evaluation(service):
    job = text_job(service, eval_fraction=0.2, steps_per_epoch=3)
    [(plain, relayed), peer] = launch(2, tokens_both_ways, service.address, job)
    assert len(plain) > 12
    assert [relayed, *peer] == [plain] * 3


def mishaps(address, url, job):
    mesh = new_mesh(dp=1, tp=2)
    with Loader.from_mesh(address, job, mesh, broadcast=True) as loader:
        next(loader)
        with pytest.raises(ConflictError, match="different changes"):
            loader.change(weights={"a": dist.get_rank(), "b": 1})
        assert httpx.get(f"{url}/v1/jobs/{job}/changes", verify=False).json() == []
        next(loader)
        if dist.get_rank() == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(UnavailableError, match="has gone"):
            next(loader)
        with pytest.raises(UnavailableError, match="has gone"):
            loader.close()
    return True


def test_peers_that_disagree_and_a_leader_that_dies_are_errors(service):
    assert launch(2, mishaps, service.address, service.url, service.job()) == [None, True]


def odd_meshes(address, job):
    mesh = new_mesh(pp=2, tp=2)
    for given, options, advice in [
        (new_mesh(dp=2, ep=2), {}, "Pass data_dims"),
        (mesh, {"data_dims": ["dp"]}, "no dimension 'dp'"),
        (mesh, {"data_dims": ["pp"]}, "out of data_dims"),
        (mesh, {"rank": 0}, "Leave it out"),
        (mesh["tp"], {"broadcast": True}, "the whole mesh"),
    ]:
        with pytest.raises(InvalidError, match=advice):
            Loader.from_mesh(address, job, given, **options)
    with Loader.from_mesh(address, job, mesh, broadcast=True) as loader:
        in_step(islice(loader, 2))
        dist.destroy_process_group()
    return True


def test_unclear_meshes_are_refused_and_closing_outlives_the_process_group(service):
    job = service.job()
    assert all(launch(4, odd_meshes, service.address, job))
    assert service.status(job)["cursor"] == 2


def resized_while_broadcasting(address, job):
    with Loader.from_mesh(address, job, new_mesh(dp=1, tp=2), broadcast=True) as loader:
        rows = in_step(islice(loader, 1))
        loader.micro_batches = 4
        refusal = error_of(loader.change, batch_size=6)[1]
        loader.change(batch_size=12)
        return rows + in_step(islice(loader, 4)), refusal


def test_peers_follow_a_new_batch_size_together(service):
    job = service.job()
    (rows, refusal), peer = launch(2, resized_while_broadcasting, service.address, job)
    first, second = replay(service.address, job, 2)
    assert rows == [first, *(second[n : n + 3] for n in range(0, 12, 3))]
    assert "Use a batch_size of 4 or 8" in refusal
    assert peer == (rows, refusal)


def inner_batches(address, job):
    mesh, seen = new_mesh(pp=3), []
    for options in [
        {"inner_fields": ["position_ids"], "shift": True},
        {"fields": ["position_ids"]},
        {"fields": ["input_ids", "position_ids"]},
    ]:
        with Loader.from_mesh(address, job, mesh, observe=True, **options) as loader:
            seen.append({name: value.tolist() for name, value in next(loader).items()})
    return seen


def test_an_inner_stage_can_ask_for_positions(service):
    first, inner, last = launch(3, inner_batches, service.address, text_job(service))
    positions = {"position_ids": first[0]["position_ids"]}
    assert (inner, last) == ([positions, positions, {}], first)
    assert list(first[0]) == ["input_ids", "labels", "position_ids"]
