"""Programs that tests need from the machine. Missing, they skip a test, but never in CI."""

import os
import shutil

import pytest


def require(program):
    """The path of `program`."""
    if path := shutil.which(program):
        return path
    reason = f"{program} is not installed; `make test` installs it or says how to."
    if os.environ.get("CI") == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)
