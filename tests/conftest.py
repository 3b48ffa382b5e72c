"""Settings and fixtures for every test."""

import gc
import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support.redis_server import RedisServer

# Libraries read these on import, and child processes inherit them. Without them, loading even a
# local file can call out to the network.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
)

# A developer's own settings must not point a test at a real server or store.
for variable in [name for name in os.environ if name.startswith("FEEDLINE_")]:
    del os.environ[variable]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.fixture
def redis_server(tmp_path_factory):
    """A running, empty Redis of this test's own."""
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(params=["sqlite", "redis"])
def store_url(request, tmp_path_factory):
    """Where an empty store is, once for each kind."""
    if request.param == "redis":
        return request.getfixturevalue("redis_server").url
    return str(tmp_path_factory.mktemp("sqlite") / "state.db")


@pytest.fixture(scope="module")
def quick_collections():
    """Each train() collects garbage, which is slow among the objects of all these imports."""
    gc.freeze()
    yield
    gc.unfreeze()
