"""What the Docker files promise, as far as it shows without an engine."""

import re
from pathlib import Path

import yaml

DOCKER = Path(__file__).parents[1] / "docker"
DOCKERFILE = (DOCKER / "Dockerfile").read_text().replace("\\\n", "")
COMPOSE = yaml.safe_load((DOCKER / "compose.yaml").read_text())
SERVER, REDIS = COMPOSE["services"]["server"], COMPOSE["services"]["redis"]


def instructions(name):
    return re.findall(rf"^{name} (.*)", DOCKERFILE, re.MULTILINE)


def kept_folders(service):
    mounts = (mount.split(":") for mount in service["volumes"])
    return [mount[1] for mount in mounts if mount[0] in COMPOSE["volumes"]]


def test_the_image_runs_without_root():
    assert int(instructions("USER")[-1]) > 0


def test_the_image_checks_its_health():
    assert "/healthz" in instructions("HEALTHCHECK")[0]


def test_the_image_installs_no_extras():
    assert re.findall(r"pip install (.*)", DOCKERFILE) == ["--no-cache-dir /src"]


def test_redis_keeps_every_acknowledged_write():
    for option in ("appendonly yes", "appendfsync always", "maxmemory-policy noeviction"):
        assert f"--{option}" in REDIS["command"]
    assert kept_folders(REDIS) == ["/data"]


def test_the_server_keeps_its_state_in_redis_and_its_cache_on_a_volume():
    settings = SERVER["environment"]
    assert settings["FEEDLINE_STORE"].startswith("redis://redis:")
    assert Path(settings["FEEDLINE_CACHE"]).is_relative_to(kept_folders(SERVER)[0])


def test_nothing_is_published_beyond_loopback():
    assert "ports" not in REDIS
    assert all(port.startswith("127.0.0.1:") for port in SERVER["ports"])
