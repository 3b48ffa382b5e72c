"""Hugging Face's Trainer on a job: in this process, on two ranks, and in the examples."""

import json
import runpy
import subprocess
import sys
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import LlamaForCausalLM, TrainerCallback
from trl import SFTConfig, SFTTrainer

from feedline import InvalidError, Loader
from feedline.integrations.transformers import FeedlineTrainer, FeedlineTrainerMixin
from tests.integrations import trainer_parts as parts
from tests.support.service import Service

ROOT = Path(__file__).parents[2]


pytestmark = pytest.mark.usefixtures("quick_collections")


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("service")) as server:
        yield server


@pytest.fixture(scope="module")
def spec(service):
    return parts.job_spec(service.folder)


@pytest.fixture(scope="module")
def swaps(service):
    return [parts.documents(service.folder, name, 9) for name in "cd"]


@pytest.fixture
def make(service, spec, tmp_path):
    """Makes a Trainer, by default on a new job."""

    def make(job=None, *, model=None, callbacks=None, **settings):
        job = job or service.job(**spec)
        trainer = parts.Recording(
            model or parts.tiny_model(dropout=0.3),
            parts.arguments(tmp_path / job, **settings),
            loader=Loader(service.address, job),
            eval_loader=Loader(service.address, job, split="eval"),
            callbacks=callbacks,
        )
        trainer.job = job
        return trainer

    return make


def on(**events):
    """A callback whose events are functions of the loader and the Trainer's state."""

    def method(event):
        def call(self, args, state, control, train_dataloader, **_):
            event(train_dataloader.loader, state)

        return call

    methods = {f"on_{name}": method(event) for name, event in events.items()}
    return type("Callback", (TrainerCallback,), methods)()


def replay(service, job, steps):
    with service.loader(job, start_step=0, observe=True) as loader:
        return dict(enumerate(batch["input_ids"].tolist() for batch in islice(loader, steps)))


def first_loss(steps):
    """The untrained model's loss on the padded rows of step 0."""
    rows = [[token for token in row if token] for row in steps[0]]
    return parts.token_losses(parts.tiny_model(), rows).mean().item()


@pytest.fixture(scope="module")
def two_ranks(service, spec, swaps, tmp_path_factory):
    """A run that is never stopped, and one that is killed after steps 7 and 9 and resumed."""
    folder = tmp_path_factory.mktemp("ranks")
    whole, broken = service.job(**spec), service.job(**spec)
    launches = [
        {"job": whole},
        {"job": broken, "kill": 7},
        {"job": broken, "resume": True, "kill": 9},
        {"job": broken, "resume": True},
    ]
    plan = {"address": service.address, "folder": str(folder), "swaps": swaps, "launches": launches}
    command = [sys.executable, "-m", "tests.integrations.trainer_ranks", json.dumps(plan)]
    subprocess.run(command, cwd=ROOT, check=True)
    results = {
        name: [json.loads((folder / f"{job}-{rank}.json").read_text()) for rank in range(2)]
        for name, job in {"whole": whole, "broken": broken}.items()
    }
    first, second = (result["rows"] for result in results["whole"])
    rows = {int(step): first[step] + second[step] for step in first}
    return SimpleNamespace(job=whole, folder=folder / whole, rows=rows, **results)


def test_two_ranks_train_on_every_row_of_the_job_and_store_the_cursor(service, two_ranks):
    assert two_ranks.rows == replay(service, two_ranks.job, 12)
    assert service.status(two_ranks.job)["cursor"] == 12


def test_kills_in_mid_epoch_and_at_an_epochs_end_leave_the_weights_bit_identical(two_ranks):
    assert list(two_ranks.broken[0]["rows"]) == ["8", "9", "10", "11"]
    for result in two_ranks.broken:
        assert result["weights"] == two_ranks.whole[0]["weights"]


def test_evaluation_counts_each_sample_once_when_the_set_does_not_divide(two_ranks, spec):
    model = LlamaForCausalLM.from_pretrained(two_ranks.folder / "checkpoint-12")
    expected = parts.held_out_losses(model, spec) | {"eval_rows": 11}
    for result in two_ranks.whole:
        assert {name: result["metrics"][name] for name in expected} == pytest.approx(expected)


def test_one_rank_resumes_two_with_the_same_global_batches(make, two_ranks, swaps):
    trainer = make(two_ranks.job, max_steps=12, callbacks=[parts.Curriculum(swaps)])
    trainer.train(str(two_ranks.folder / "checkpoint-6"))
    assert trainer.rows == {step: two_ranks.rows[step] for step in range(6, 12)}


@pytest.mark.parametrize(("strategy", "steps"), [("steps", [1, 4, 5, 8, 9]), ("epoch", [4, 8, 9])])
def test_every_checkpoint_resumes_to_the_same_weights(make, swaps, strategy, steps):
    settings = {"max_steps": 9, "callbacks": [parts.Curriculum(swaps)], "eval_strategy": "epoch"}
    whole = make(save_strategy=strategy, save_steps=1, **settings)
    whole.train()
    for step in steps:
        resumed = make(whole.job, **settings)
        resumed.train(f"{whole.args.output_dir}/checkpoint-{step}")
        assert resumed.rows == {n: whole.rows[n] for n in range(step, 9)}
        assert parts.weights(resumed.model) == parts.weights(whole.model)


def test_stopping_in_mid_epoch_makes_no_change_that_a_longer_run_would_lack(make, swaps):
    settings = {"callbacks": [parts.Curriculum(swaps)], "save_strategy": "epoch"}
    whole, short = make(max_steps=8, **settings), make(max_steps=6, **settings)
    whole.train()
    short.train()
    short.args.max_steps = 8
    short.train(resume_from_checkpoint=True)
    assert short.rows == {6: whole.rows[6], 7: whole.rows[7]}


def test_a_change_applies_to_the_next_step_and_shows_in_the_logs(make):
    sources = []

    def step_end(loader, state):
        sources.append(set(loader.last.sources))
        if state.global_step == 2:
            loader.change(weights={"a": 0, "b": 1})

    trainer = make(max_steps=3, callbacks=[on(step_end=step_end)], logging_strategy="epoch")
    trainer.train()
    assert sources[2] == {"b"}
    log = trainer.state.log_history[0]
    assert (log["data/share/b"], log["data/epochs/a"], log["data/epochs/b"]) == (1, 0.4, 0.8)
    assert log["data/wait_seconds"] >= 0


@pytest.mark.parametrize("counts_tokens", [True, False])
def test_a_steps_loss_is_the_mean_over_all_its_labelled_tokens(make, counts_tokens):
    model = parts.tiny_model()
    model.accepts_loss_kwargs = counts_tokens
    trainer = make(model=model, max_steps=1)
    assert trainer.train().training_loss == pytest.approx(first_loss(trainer.rows))


def test_packed_documents_stay_apart(make, service, spec):
    job = service.job(**spec | {"mode": "binpack", "seq_len": 24})
    metrics = make(job).evaluate()
    expected = parts.held_out_losses(parts.tiny_model(), spec)
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)
    with pytest.raises(InvalidError, match="use_cache"):
        make(job, use_cache=True).train()


def test_the_mixin_gives_trl_the_same_losses(service, spec, tmp_path):
    class Tuner(FeedlineTrainerMixin, SFTTrainer):
        pass

    job = service.job(**spec)
    sizes = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    trainer = Tuner(
        parts.tiny_model(),
        SFTConfig(str(tmp_path), max_steps=1, use_cpu=True, bf16=False, **sizes),
        processing_class=parts.chat_tokenizer(["end"]),
        loader=Loader(service.address, job),
        eval_loader=Loader(service.address, job, split="eval"),
    )
    metrics, expected = trainer.evaluate(), parts.held_out_losses(parts.tiny_model(), spec)
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)
    assert trainer.train().training_loss == pytest.approx(first_loss(replay(service, job, 1)))


def test_labels_that_are_not_tokens_are_averaged_over_rows(make, service):
    class Offset(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.offset = torch.nn.Parameter(torch.zeros(()))

        def forward(self, labels):
            return {"loss": (labels - self.offset).mean()}

    path = service.records({"labels": float(n)} for n in range(9))
    other = service.records({"labels": 0.0} for _ in range(9))
    job = service.job(sources={"a": {"path": other, "eval_path": path}})
    assert make(job, model=Offset()).evaluate()["eval_loss"] == 4


def test_buckets_set_the_rows_of_each_step(make, service, spec):
    keys = spec | {"mode": "bucket", "buckets": {6: 4, 12: 2}, "batch_size": None, "seq_len": None}
    trainer = make(service.job(**keys), max_steps=6)
    trainer.train()
    assert trainer.rows == replay(service, trainer.job, 6)
    assert {len(rows) for rows in trainer.rows.values()} == {2, 4}


@pytest.mark.parametrize(
    ("keys", "settings", "steps"),
    [
        ({"steps": 5}, {}, 5),
        ({"epochs": 2}, {}, 8),
        ({"epochs": 2}, {"max_steps": 3}, 3),
        ({"epochs": 2}, {"num_train_epochs": 1.5}, 6),
        ({"steps": 5}, {"max_steps": 7}, 5),
        ({}, {"num_train_epochs": 1}, 4),
    ],
)
def test_the_jobs_end_serves_unless_the_trainer_has_one(make, service, spec, keys, settings, steps):
    reweight = on(epoch_end=lambda loader, _: loader.change(weights={"a": 1, "b": 2}))
    trainer = make(service.job(**spec, **keys), callbacks=[reweight], **settings)
    assert trainer.train().global_step == steps
    assert service.status(trainer.job)["cursor"] == steps


def test_epochs_follow_a_swap_that_changes_their_length(make, swaps):
    ends = []

    def epoch_end(loader, state):
        ends.append((state.epoch, state.global_step))
        loader.change(sources={"b": swaps[0]}, steps_per_epoch=4 - int(state.epoch))

    trainer = make(max_steps=9, callbacks=[on(epoch_end=epoch_end)], save_strategy="epoch")
    trainer.train()
    trainer.train(f"{trainer.args.output_dir}/checkpoint-7")
    assert ends == [(1, 4), (2, 7), (3, 9), (3, 9)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"per_device_train_batch_size": 3}, "expects 6.* 8 x 1, 4 x 2, 2 x 4, 1 x 8"),
        ({"dataloader_num_workers": 2}, "each worker would give the same batches"),
        ({"ignore_data_skip": True}, "Remove ignore_data_skip"),
        (
            {"callbacks": [on(epoch_begin=lambda loader, _: loader.change(steps_per_epoch=2))]},
            "set max_steps",
        ),
        (
            {"callbacks": [on(save=lambda loader, _: loader.change())], "save_strategy": "epoch"},
            "on_save",
        ),
    ],
)
def test_settings_at_odds_with_the_job_are_refused(make, settings, message):
    with pytest.raises(InvalidError, match=message):
        make(**settings).train()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 0, "world_size": 2}, "rank 0 of 2, but .* 1 data-parallel"),
        ({"start_step": 3}, "Remove start_step"),
        ({"split": "eval"}, "split='train'"),
    ],
)
def test_a_loader_at_odds_with_the_trainer_is_refused(service, tmp_path, options, message):
    loader = Loader(service.address, "any", **options)
    with pytest.raises(InvalidError, match=message):
        FeedlineTrainer(parts.tiny_model(), parts.arguments(tmp_path), loader=loader).train()


def test_a_checkpoint_without_loader_state_is_refused(make, tmp_path):
    trainer = make()
    trainer.state.save_to_json(tmp_path / "trainer_state.json")
    with pytest.raises(InvalidError, match=r"no loader state.*from_pretrained"):
        trainer.train(str(tmp_path))


def run_example(monkeypatch, name, *options):
    monkeypatch.setattr(sys, "argv", [name, *map(str, options)])
    runpy.run_path(str(ROOT / "examples" / name))["main"]()


def last_state(folder):
    paths = folder.glob("checkpoint-*/trainer_state.json")
    return max((json.loads(path.read_text()) for path in paths), key=lambda s: s["global_step"])


def test_the_trainer_example_reweights_and_resumes(service, spec, tmp_path, monkeypatch):
    sources = spec["sources"] | {"a": spec["sources"]["a"] | {"weight": 3}}
    job = service.job(**spec | {"mode": "pack", "batch_size": 16, "sources": sources})
    options = f"--address={service.address}", f"--job={job}", f"--output-dir={tmp_path}"
    for steps in (4, 6):
        run_example(monkeypatch, "train_trainer.py", *options, f"--steps={steps}")
    shares = [log["data/share/a"] for log in last_state(tmp_path)["log_history"]]
    assert shares == [0.75] + [0.5] * 5


def test_the_sft_example_trains_an_epoch_and_evaluates(tmp_path, monkeypatch):
    words = ["end", "user", "assistant", *map(str, range(60))]
    model, chats, output = tmp_path / "model", tmp_path / "chats.jsonl", tmp_path / "output"
    parts.chat_tokenizer(words).save_pretrained(model)
    parts.tiny_model(vocab_size=len(words)).save_pretrained(model)
    turns = [[{"role": role, "content": n} for role in words[1:3]] for n in words[3:]]
    chats.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in turns))
    options = f"--model={model}", "--seq-len=16", f"--output-dir={output}"
    run_example(monkeypatch, "train_sft.py", chats, *options)
    state = last_state(output)
    assert state["epoch"] == 1
    assert state["global_step"] == state["max_steps"] > 1
    evaluation = state["log_history"][-1]
    assert evaluation["eval_loss"] == evaluation["eval_loss/chats"] > 0


def test_max_steps_is_enough_for_a_streamed_job_without_epochs(service, spec, make):
    sources = {name: source | {"streaming": True} for name, source in spec["sources"].items()}
    trainer = make(service.job(mode="pad", seq_len=12, sources=sources), max_steps=7)
    trainer.train()
    assert {step: len(rows) for step, rows in trainer.rows.items()} == dict.fromkeys(range(7), 8)


def test_a_new_batch_size_is_refused_beforehand_and_taken_by_a_resume(service, spec, make):
    scheduled = make(service.job(**spec, schedule=[{"step": 3, "batch_size": 16}]))
    with pytest.raises(InvalidError, match=r"at step 3\. The run takes only batch_size 8, not 16"):
        scheduled.train()
    assert scheduled.rows == {}

    def refused(loader, _):
        with pytest.raises(InvalidError, match="Stop it at a checkpoint"):
            loader.change(batch_size=16)

    first = make(callbacks=[on(step_end=refused)], max_steps=2, save_strategy="steps")
    first.train()
    assert service.rest("POST", f"/v1/jobs/{first.job}/changes", {"batch_size": 16}).is_success
    second = make(first.job, max_steps=4, gradient_accumulation_steps=4)
    second.train(resume_from_checkpoint=True)
    assert first.rows | second.rows == replay(service, first.job, 4)
    assert len(second.rows[2]) == 16


def test_a_new_seq_len_is_followed_only_under_max_steps(service, spec, make):
    keys = spec | {"mode": "pack", "repack": True, "schedule": [{"step": 1, "seq_len": 20}]}
    job = service.job(**keys)
    with pytest.raises(InvalidError, match="only with max_steps set"):
        make(job).train()
    (trainer := make(job, max_steps=2)).train()
    assert trainer.rows == replay(service, job, 2)
    assert [len(rows[0]) for rows in trainer.rows.values()] == [12, 20]


def test_shifted_labels_are_refused(service, spec, tmp_path):
    loader = Loader(service.address, service.job(**spec), shift=True)
    with pytest.raises(InvalidError, match="Remove shift from loader"):
        FeedlineTrainer(parts.tiny_model(), parts.arguments(tmp_path), loader=loader)
