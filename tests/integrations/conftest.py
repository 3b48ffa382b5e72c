"""What these tests share."""

import pytest

from tests.support.service import Service


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    """A server that tests share, each with jobs of its own."""
    with Service(tmp_path_factory.mktemp("service")) as server:
        yield server
