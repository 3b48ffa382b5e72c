"""Folders that the server's user may not use are refused before it listens."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from feedline import FeedlineError
from feedline_server import embedded
from feedline_server.api.settings import Settings


@pytest.fixture
def base():
    with tempfile.TemporaryDirectory() as name:  # pytest's own folders are closed to other users.
        for folder in (".", "data", "cache", "cache/shards", "state"):
            (Path(name) / folder).mkdir(exist_ok=True)
            (Path(name) / folder).chmod(0o777)
        (Path(name) / "state/db").touch()
        (Path(name) / "state/db").chmod(0o666)
        yield Path(name)


@contextmanager
def without_privileges():
    """Yield a user id that modes hold for. `os.access` goes by the real one."""
    real = os.getuid()
    os.setreuid(real or 1_000_710_000, -1)
    try:
        yield os.getuid()
    finally:
        os.setreuid(real, -1)


def places(base):
    return {"data_roots": (base / "data",), "cache": base / "cache", "store": f"{base}/state/db"}


@pytest.mark.parametrize(
    ("closed", "mode", "subject"),
    [
        ("data", 0o000, "The data root"),
        (".", 0o000, "The data root"),
        ("cache", 0o555, "The cache"),
        ("cache", 0o000, "The cache"),
        ("cache/shards", 0o555, "The cache"),
        ("state", 0o555, "The store"),
        ("state/db", 0o444, "The store"),
    ],
)
def test_a_closed_folder_is_named_with_the_user_and_the_fix(base, closed, mode, subject):
    (base / closed).chmod(mode)
    with (
        without_privileges() as user,
        pytest.raises(FeedlineError) as refusal,
        embedded(**places(base)),
    ):
        pass
    assert str(refusal.value).startswith(subject)
    assert f"by user id {user}: {base / closed} is " in str(refusal.value)
    assert "group_add" in str(refusal.value)


def test_a_server_that_prepares_nothing_may_have_a_read_only_cache(base, caplog):
    (base / "cache").chmod(0o555)
    with without_privileges():
        Settings(**places(base), no_prepare=True).check_folders()
    assert "is read-only" in caplog.text


def test_folders_that_can_be_made_pass(base, caplog):
    with without_privileges():
        Settings(data_roots=(base,), cache=base / "a/b", store=f"{base}/c/d").check_folders()
    assert not caplog.text
