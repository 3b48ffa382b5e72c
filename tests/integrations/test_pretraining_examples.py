"""The nanoGPT-style loop and the data iterator for Megatron, from examples/."""

import runpy
import sys

import torch

from tests.integrations.launching import EXAMPLES, text_job


def run(monkeypatch, name, **options):
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
    monkeypatch.setattr(sys, "argv", [name, *flags])
    return runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def test_the_nanogpt_loop_learns_and_resumes_exactly(service, tmp_path, monkeypatch, capsys):
    job = text_job(service, batch_size=4)
    for name, steps in [("whole", 50), ("resumed", 20), ("resumed", 50)]:
        options = {"address": service.address, "job": job, "checkpoint": tmp_path / name}
        run(monkeypatch, "train_nanogpt.py", steps=steps, **options)
    whole, resumed = (torch.load(tmp_path / name)["model"] for name in ("whole", "resumed"))
    assert all(torch.equal(whole[key], resumed[key]) for key in whole)
    assert float(capsys.readouterr().out.split()[-1]) < 3.5  # By chance it would be 5.6.


def test_megatron_gets_next_tokens_and_a_mask_that_keeps_documents_apart(
    service, monkeypatch, capsys
):
    source = {"path": service.records([{"ids": [5, 6, 7]}, {"ids": [8, 9]}]), "tokens": "ids"}
    job = service.job(sources={"s": source}, mode="pack", seq_len=5, batch_size=4, shuffle=False)
    sizes = {"micro_batch_size": 1, "global_batch_size": 4, "seq_length": 5}
    example = run(monkeypatch, "megatron_data.py", address=service.address, job=job, **sizes)
    assert "loss_mask: torch.float32 [1, 5]" in capsys.readouterr().out
    with service.loader(job, format="torch", shift=True, world_size=2) as loader:
        batches = example["data_iterator"](loader, **sizes)
        batch = {name: value.tolist() for name, value in next(batches).items()}
        assert (loader.step, next(batches) and loader.step) == (0, 1)
    seen = [[1, 0, 0, 0, 0], [1, 1, 0, 0, 0], [1, 1, 1, 0, 0], [0, 0, 0, 1, 0], [0, 0, 0, 1, 1]]
    assert batch == {
        "tokens": [[5, 6, 7, 8, 9]],
        "labels": [[6, 7, 0, 9, 0]],
        "loss_mask": [[1, 1, 0, 1, 0]],
        "position_ids": [[0, 1, 2, 0, 1]],
        "attention_mask": [[[[not key for key in query] for query in seen]]],
    }
