"""The example that trains on images."""

import re
import runpy
from pathlib import Path

import torch

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_images.py"


def test_it_learns_through_a_reweight_and_resumes_exactly_with_other_workers(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    main = runpy.run_path(str(EXAMPLE))["main"]
    main(["--steps=80", "--reweight-at=30", "--checkpoint=whole.pt"])
    printed = re.findall(r"(\d+)% right, (\d+)% noisy", capsys.readouterr().out)
    assert [noisy for _, noisy in printed] == ["25", "75", "75", "75"]
    assert int(printed[-1][0]) > 60

    for steps, workers in ((50, 1), (80, 4)):
        main(
            [f"--steps={steps}", "--reweight-at=30", f"--workers={workers}", "--checkpoint=cut.pt"]
        )
    whole, resumed = (torch.load(name)["model"] for name in ("whole.pt", "cut.pt"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
