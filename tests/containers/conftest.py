"""Tests in real containers, which `make containers` runs."""

from types import SimpleNamespace

import pytest

from feedline_server.util.hashing import json_hash
from tests.containers.stack import ROOT, Stack, docker


@pytest.fixture(scope="session")
def images():
    """This checkout's images. They stay, so that the next run finds their layers."""
    tag = json_hash(str(ROOT))[:8]
    server, rank = f"feedline-test:{tag}", f"feedline-test-rank:{tag}"
    docker("build", "--file=docker/Dockerfile", f"--tag={server}", ".", cwd=ROOT)
    file = "--file=docker/trainer.Dockerfile"
    docker("build", file, "--build-arg=TORCH=", f"--tag={rank}", ".", cwd=ROOT)
    return SimpleNamespace(server=server, rank=rank)


@pytest.fixture
def stack(tmp_path, images):
    """A stack of which nothing is up yet."""
    stack = Stack(tmp_path, images)
    yield stack
    stack.close()
