"""A reader's empty folder, and the models that the recipes would download."""

import pytest
import torch

from tests.manual.models import save_stand_ins
from tests.manual.session import Session


@pytest.fixture
def session(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Session() as session:
        yield session


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save_stand_ins(folder)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # On models this small, threads only wait for each other.
    yield folder
    torch.set_num_threads(threads)
