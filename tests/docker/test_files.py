"""What the Docker files promise, and running their commands does not show."""

import pytest

from tests.docker.files import ROOT, instructions, services

SERVICES = services({})


def test_plain_up_starts_redis_and_one_server_that_both_come_back():
    plain = {name: s["restart"] for name, s in SERVICES.items() if "profiles" not in s}
    assert plain == {"redis": "unless-stopped", "server": "unless-stopped"}


@pytest.mark.parametrize("name", ["server", "replica", "trainer"])
def test_an_image_runs_without_root_and_owns_its_volume(name):
    service = SERVICES[name]
    assert int(instructions(service, "USER")[-1]) > 0
    folder = service["volumes"][0].partition(":")[2]
    assert f"install -d -o feedline -g feedline {folder}" in instructions(service, "RUN")[-1]


@pytest.mark.parametrize("name", ["server", "trainer"])
def test_the_build_is_sent_every_file_that_it_copies(name):
    sent = (ROOT / ".dockerignore").read_text().splitlines()
    copies = [line.split()[0] for line in instructions(SERVICES[name], "COPY")]
    assert [file for file in copies if f"!{file}" not in sent] == ["--from=build"]


def test_redis_keeps_every_acknowledged_write():
    for option in ("appendonly yes", "appendfsync always", "maxmemory-policy noeviction"):
        assert f"--{option}" in SERVICES["redis"]["command"]


def test_nothing_is_published_beyond_loopback():
    assert "ports" not in SERVICES["redis"]
    ports = [port for service in SERVICES.values() for port in service.get("ports", [])]
    assert {port.split(":")[0] for port in ports} == {"127.0.0.1"}


def test_the_data_is_read_only():
    assert "/srv/text:/data:ro" in services({"DATA_DIR": "/srv/text"})["server"]["volumes"]


def test_the_trainer_gets_the_weaker_token():
    def token(**given):
        return services(given)["trainer"]["environment"]["FEEDLINE_TOKEN"]

    assert token(FEEDLINE_TOKEN="full", FEEDLINE_READER_TOKEN="reader") == "reader"
    assert token(FEEDLINE_TOKEN="full", FEEDLINE_READER_TOKEN="") == "full"
