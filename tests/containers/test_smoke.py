"""The smoke test that users run."""

from tests.containers.stack import ROOT, docker, run


def test_the_smoke_test_passes_and_leaves_nothing():
    said = run(ROOT / "docker/smoke.sh").stdout
    assert "Identical: every row" in said
    project = said.split("as the project ")[1].split()[0]
    for listing in ("ps --all", "volume ls", "network ls", "image ls"):
        assert project not in docker(*listing.split())
