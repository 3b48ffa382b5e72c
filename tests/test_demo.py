"""`feedline demo`, run as a user runs it."""

import os
import re
import subprocess
import sys

import psutil
import pytest

from feedline import FeedlineError
from feedline_server.cli.demo.story import compare


def processes_in(folder):
    return [p for p in psutil.process_iter(["cwd"]) if str(folder) in (p.info["cwd"] or "")]


def test_the_demo_equals_its_replay_and_leaves_nothing_behind(tmp_path):
    absent, work = tmp_path / "absent", tmp_path / "work"
    absent.mkdir()
    work.mkdir()
    for library in ("torch", "httpx", "datasets"):
        (absent / f"{library}.py").write_text("raise ModuleNotFoundError(name=__name__)")
    settings = {"PYTHONPATH": str(absent), "TMPDIR": str(work), "FEEDLINE_STORE": "mine.db"}
    settings |= {"FEEDLINE_TLS": "true", "FEEDLINE_TOKEN": "not a token"}
    done = subprocess.run(
        [sys.executable, "-m", "feedline_server", "demo"],
        cwd=work,
        env=os.environ | settings | {"HF_HUB_OFFLINE": "1", "COLUMNS": "100"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, done.stderr) == (0, "")
    shares = re.findall(r"([\d.]+)% \((\d+)%\)", done.stdout)
    assert [int(asked) for _, asked in shares] == [75, 25, 20, 80, 20, 80]
    assert all(abs(float(seen) - int(asked)) < 0.5 for seen, asked in shares)
    assert "Identical" in done.stdout
    assert not processes_in(work)
    assert not list(work.iterdir())


@pytest.mark.parametrize("last", [[[("code", "c")]], [[("prose", "b")]], []])
def test_a_replay_that_differs_is_an_error(last):
    with pytest.raises(FeedlineError, match=r"differs .* at step 1"):
        compare([[("code", "a")], [("code", "b")]], [[("code", "a")], *last])
