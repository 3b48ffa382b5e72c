"""Micro-batches, transforms, devices and the flattened layout."""

import threading
from itertools import islice

import pytest
import torch

from feedline import FeedlineError, InvalidError
from tests.support import wait_until
from tests.support.servers import replay, take


def noise(batch, generator):
    return batch | {"noise": generator.integers(2**62)}


def noises(loader, count):
    return [batch["noise"] for batch in islice(loader, count)]


def token_job(service, **keys):
    records = [{"ids": ids} for ids in ([1, 2, 3], [4, 5], [6, 7, 8, 9], [10])]
    source = {"path": service.records(records), "tokens": "ids"}
    return service.job(sources={"a": source}, shuffle=False, **keys)


def test_micro_batches_make_up_each_step(service):
    job = service.job()
    with service.loader(job, micro_batches=4) as loader:
        assert len(loader) == 8 * 4
        parts = [batch["id"] for batch in loader.epoch()]
        assert (loader.step, loader.last.step, len(loader.last.sources)) == (8, 7, 2)
    assert [row for part in parts for row in part] == [
        row for batch in replay(service.address, job, 8) for row in batch
    ]


def test_a_step_that_is_half_yielded_is_neither_saved_nor_finished(service):
    job = service.job()
    with service.loader(job, micro_batches=2) as loader:
        take(loader, 3)
        assert loader.step == 1
        for call in (loader.state_dict, lambda: loader.change(steps=9)):
            with pytest.raises(InvalidError, match="1 micro-batch"):
                call()
    assert service.status(job)["cursor"] == 1


def test_micro_batches_that_do_not_divide_are_refused_with_those_that_do(service):
    with service.loader(service.job(), micro_batches=3) as loader:
        with pytest.raises(InvalidError, match="Use one of 1, 2, 4, 8"):
            next(loader)
        loader.micro_batches = 2
        next(loader)
        assert loader.last.step == 0


def test_a_transforms_randomness_resumes_exactly(service):
    job = service.job()
    with service.loader(job, transform=noise, micro_batches=2) as loader:
        first = noises(loader, 6)
        state = loader.state_dict()
        rest = noises(loader, 6)
    with service.loader(job, transform=noise, micro_batches=2) as loader:
        loader.load_state_dict(state)
        assert noises(loader, 6) == rest
    assert len({*first, *rest}) == 12


def test_a_transforms_randomness_differs_by_rank_and_seed(service):
    found = []
    for seed in (0, 1):
        with service.ranks(service.job(seed=seed), 2, transform=noise) as ranks:
            found += [next(rank)["noise"] for rank in ranks]
    assert len(set(found)) == 4


def test_a_transform_runs_ahead_of_the_loop_but_never_across_a_change(service):
    job, threads = service.job(), []

    def note(batch, _):
        threads.append(threading.current_thread())
        return batch

    with service.loader(job, transform=note) as loader:
        wait_until(lambda: next(loader) and len(threads) > loader.step, "work to be done ahead")
        loader.change(weights={"a": 0, "b": 1})
        assert {row[0] for batch in take(loader, 3) for row in batch} == {"b"}
    assert threading.current_thread() not in threads


@pytest.mark.parametrize(
    ("transform", "advised"), [(lambda batch: batch, True), (lambda batch, _: batch + 1, False)]
)
def test_only_a_transform_with_the_wrong_arguments_is_told_them(service, transform, advised):
    with (
        service.loader(service.job(), transform=transform) as loader,
        pytest.raises(FeedlineError, match="TypeError") as caught,
    ):
        next(loader)
    assert ("def transform(batch, generator)" in str(caught.value)) == advised


def test_a_failing_transform_is_not_the_end_of_the_data_and_loses_no_step(service):
    failures = [StopIteration()]

    def fail_once(batch, _):
        if failures:
            raise failures.pop()
        return batch

    with service.loader(service.job(), transform=fail_once) as loader:
        with pytest.raises(FeedlineError, match="transform failed at step 0"):
            next(loader)
        next(loader)
        assert loader.last.step == 0


@pytest.mark.parametrize("device", ["cpu", "meta", *(["cuda"] * torch.cuda.is_available())])
def test_tensors_arrive_on_the_device(service, device):
    job = token_job(service, mode="pack", seq_len=5, batch_size=2)
    with service.loader(job, format="torch", device=device) as loader:
        batches = list(islice(loader, 20))
    assert {tensor.device.type for batch in batches for tensor in batch.values()} == {device}
    if device != "meta":
        assert all(b["input_ids"].tolist() == [[1, 2, 3, 4, 5], [6, 7, 8, 9, 10]] for b in batches)


def test_a_device_that_does_not_exist_is_refused_at_once(service):
    with pytest.raises(InvalidError, match="device 'abacus'"):
        service.loader("any", format="torch", device="abacus")


@pytest.mark.parametrize(
    ("keys", "bounds"),
    [
        ({"mode": "pad", "seq_len": 4, "batch_size": 4}, [0, 3, 5, 9, 10]),
        ({"mode": "pack", "seq_len": 4, "batch_size": 3}, [0, 3, 4, 5, 8, 9, 10]),
    ],
)
def test_a_flattened_batch_has_no_padding_and_bounds_each_document(service, keys, bounds):
    with service.loader(token_job(service, **keys), format="torch", flatten=True) as loader:
        batch = next(loader)
    assert batch["input_ids"].tolist() == [list(range(1, 11))]
    assert batch["cu_seq_lens_q"].tolist() == batch["cu_seq_lens_k"].tolist() == bounds
    assert batch["cu_seq_lens_q"].dtype == torch.int32
    assert batch["max_length_q"] == batch["max_length_k"] == (4 if keys["mode"] == "pad" else 3)
    assert (batch["position_ids"][0] == 0).nonzero().ravel().tolist() == bounds[:-1]
    assert (batch["labels"][0] == -100).nonzero().ravel().tolist() == bounds[:-1]
    assert "attention_mask" not in batch


def test_rows_cannot_be_flattened(service):
    loader = service.loader(service.job(), flatten=True)
    with loader, pytest.raises(InvalidError, match="token mode"):
        next(loader)
