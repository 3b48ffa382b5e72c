"""Lightning on gloo ranks, with dropout, accumulation, validation and a change of weights."""

import pytest
import torch

from tests.integrations.launching import example, launch, text_job
from tests.support.servers import replay

POINTS = ["step-2", "inside-2", "step-3", "validation-3", "epoch-3", "inside-3", "step-4"]


def on_ranks(ranks, name, *arguments):
    return launch(ranks, _call, name, *arguments)


def _call(name, *arguments):
    from tests.integrations import lightning_ranks  # Only the ranks need Lightning.

    return getattr(lightning_ranks, name)(*arguments)


def new_job(service, **keys):
    spec = service.spec(steps_per_epoch=3, **keys)
    spec["sources"]["a"]["eval_path"] = service.rows("e", 11)
    assert service.submit(spec)["state"] == "ready"
    return spec["name"]


def batches(results):
    steps = results[0]["rows"]
    return {step: [row for each in results for row in each["rows"][step]] for step in steps}


def expected(service, job, start=0, stop=9):
    return dict(enumerate(replay(service.address, job, stop - start, start), start))


@pytest.fixture(scope="module")
def runs(service, tmp_path_factory):
    """A run of three epochs on two ranks, and one resumed from each kind of checkpoint."""
    job, folder = new_job(service), tmp_path_factory.mktemp("checkpoints")
    results = on_ranks(2, "fit_and_resume", service.address, job, folder, POINTS, {})
    whole, resumed = zip(*results, strict=True)
    return job, folder, whole, resumed


def test_the_ranks_train_on_the_jobs_batches_and_a_change_applies_to_the_next_step(service, runs):
    job, _, whole, _ = runs
    assert batches(whole) == expected(service, job)
    assert [{row[0] for row in batches(whole)[step]} for step in (3, 4)] == [{"a", "b"}, {"b"}]


def test_validation_sees_each_sample_once(runs):
    held_out = [row for each in runs[2] for row in each["held_out"]]
    assert sorted(held_out) == sorted(f"e{n}" for n in range(11))


@pytest.mark.parametrize("point", POINTS)
def test_exact_resume_ends_with_identical_weights(service, runs, point):
    job, _, whole, resumed = runs
    results = [each[point] for each in resumed]
    assert batches(results) == expected(service, job, int(point[-1]))
    assert results[0]["weights"] == whole[0]["weights"]


def test_exact_resume_holds_under_max_steps_and_validation_inside_a_step(service, tmp_path):
    job, points = new_job(service), ["epoch-3", "step-3", "validation-1", "inside-3"]
    options = {"max_epochs": -1, "max_steps": 7, "val_check_interval": 3}
    [(whole, resumed)] = on_ranks(
        1, "fit_and_resume", service.address, job, tmp_path, points, options
    )
    for point in points:
        assert batches([resumed[point]]) == expected(service, job, int(point[-1]), 7), point
        assert resumed[point]["weights"] == whole["weights"], point


@pytest.mark.parametrize("point", ["step-2", "epoch-3"])
def test_a_killed_run_resumes_with_identical_weights(service, runs, tmp_path, point):
    job = new_job(service)
    assert on_ranks(2, "fit_and_die", service.address, job, tmp_path, point) == [None, None]
    results = on_ranks(2, "fit", service.address, job, tmp_path / point)
    assert results[0]["weights"] == runs[2][0]["weights"]


def test_lightning_restores_no_random_state_so_unseeded_only_the_batches_agree(service, tmp_path):
    arguments = service.address, new_job(service), tmp_path, ["step-2"], {"seeded": False}
    [(whole, resumed)] = on_ranks(1, "fit_and_resume", *arguments)
    assert resumed["step-2"]["rows"].items() < whole["rows"].items()
    assert resumed["step-2"]["weights"] != whole["weights"]


def test_one_rank_with_twice_the_accumulation_resumes_on_the_same_batches(service, runs):
    job, folder, _, _ = runs
    options = {"accumulate_grad_batches": 4}
    results = on_ranks(1, "fit_with", service.address, job, folder / "step-4", options)
    assert batches(results) == expected(service, job, 4)


def test_model_checkpoint_may_save_again_just_after_a_resume(service, runs, tmp_path):
    name = "resume_twice_with_lightnings_own_checkpoints"
    results = on_ranks(2, name, service.address, new_job(service), tmp_path)
    assert results[0]["weights"] == runs[2][0]["weights"]


def test_a_bare_loader_that_would_resume_at_another_batch_is_refused(service, tmp_path):
    job = new_job(service)
    [(rows, refusal)] = on_ranks(1, "resume_a_bare_loader", service.address, job, tmp_path)
    assert rows == expected(service, job, 3, 6)
    assert "at batch 0. Pass FeedlineDataModule(loader)" in refusal


def test_training_stops_at_the_jobs_end(service):
    job, options = new_job(service, steps=5), {"max_epochs": -1, "evaluate": False}
    results = on_ranks(2, "fit_with", service.address, job, None, options)
    assert batches(results) == expected(service, job, 0, 5)


def test_what_is_at_odds_with_the_trainer_is_refused_with_what_to_do(service, tmp_path):
    [said] = on_ranks(1, "refusals", service.address, new_job(service), tmp_path)
    assert "start_step=1" in said["checkpoint"]
    assert "rank=0, world_size=1" in said["world size"]
    assert "Use one of 1, 2, 4, 8" in said["accumulation"]
    assert "Leave micro_batches out" in said["micro_batches"]
    assert "a multiple of 2" in said["limit"]


def test_the_example_resumes_with_identical_weights(service, tmp_path):
    options = {"address": service.address, "job": text_job(service), "devices": 2}
    for name, steps in [("whole", 10), ("parts", 5), ("parts", 10)]:
        example("train_lightning.py", 2, steps=steps, checkpoint=tmp_path / name, **options)
    whole, parts = (torch.load(tmp_path / name / "last.ckpt") for name in ("whole", "parts"))
    assert parts["feedline"]["loader"]["step"] == 10
    torch.testing.assert_close(parts["state_dict"], whole["state_dict"], rtol=0, atol=0)


def test_a_new_batch_size_is_followed_unless_it_would_alter_the_length_of_an_epoch(service):
    schedule = [{"step": 2, "batch_size": 12}]
    fixed, derived = new_job(service, schedule=schedule), service.job(schedule=schedule)
    [(rows, refusal)] = on_ranks(1, "fit_across_sizes", service.address, fixed, derived)
    assert rows == expected(service, fixed, 0, 3)
    assert [len(each) for each in rows.values()] == [8, 8, 12]
    assert "Give the job a `steps_per_epoch`" in refusal
    assert service.status(derived)["cursor"] == 0
