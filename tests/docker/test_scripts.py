"""The scripts and files in docker/, as far as they need no Docker. See also tests/containers."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    return subprocess.run(command, check=False, cwd=ROOT, capture_output=True, text=True, **options)


def test_the_packages_and_the_images_have_one_version():
    files = [ROOT / "pyproject.toml", ROOT / "client/pyproject.toml", *ROOT.glob("docker/**/*")]
    stated = re.compile(
        r'(?:^version = "|image\.version=|feedline(?:-trainer)?:|newTag: )(\d+\.[\d.]+)',
        re.MULTILINE,
    )
    found = [
        version
        for file in files
        if file.suffix in (".toml", ".yaml") or "Dockerfile" in file.name
        for version in stated.findall(file.read_text())
    ]
    assert len(found) >= 6
    assert len(set(found)) == 1


@pytest.mark.parametrize(
    ("steps", "complaint"),
    [
        ([], "did not reach the change"),
        ([0, 1, 3], "left out step 2"),
        ([0, 1], "differs from what was trained on at step 0"),
    ],
)
def test_the_replay_refuses_a_wrong_record(tmp_path, steps, complaint):
    job = tmp_path / "job.yaml"
    job.write_text((ROOT / "docker/sample.yaml").read_text())
    for source in ("code", "prose"):
        (tmp_path / f"{source}.jsonl").write_text(json.dumps({"text": source * 200}))
    record = "".join(json.dumps({"step": step, "rows": ["0" * 64] * 16}) + "\n" for step in steps)
    change = json.dumps({"step": 1, "weights": {"code": 1, "prose": 4}})
    replay = run(sys.executable, "docker/replay.py", job, change, input=record)
    assert replay.returncode == 1
    assert complaint in replay.stderr
