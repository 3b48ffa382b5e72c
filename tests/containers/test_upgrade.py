"""docs/upgrading.md, followed from the image, files and volumes of release 0.1.0."""

import shutil
import subprocess
from contextlib import contextmanager

import pytest

from tests.containers.stack import NO_DNS, ROOT, docker, inspect, shell_blocks
from tests.faults.release import RELEASE

SAVE, REPLACE_SERVERS, MOVE_REDIS, RESTORE, GO_BACK = shell_blocks("upgrading.md")
LONGEST_WAIT = 3
STEPS = 80
"""Twice what a rank may have in its buffer: to get that far, it must be served."""
IMAGE = "feedline-test:0.1.0"
NEW_CHANGES = [
    "append sample code /data/prose.jsonl",
    "exclude sample code /data/code.jsonl:0",
    "swap sample code /data/prose.jsonl",
    "add sample more /data/code.jsonl --weight 1",
    "change sample batch_size=8",
]


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The release's files. Its image stays, since its Dockerfile would install all anew."""
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True, check=True)
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    if not docker("image", "ls", "--quiet", IMAGE):
        options = "--file=docker/Dockerfile", "--build-arg=EXTRAS=", f"--tag={IMAGE}"
        docker("build", *options, ".", cwd=folder)
    return folder


class Deployment:
    """A stack that can have either release checked out, and two ranks with the released client."""

    def __init__(self, stack, release):
        self.stack, self.release = stack, release
        self.ranks, self.changes = [], []
        self._services = stack.services

    def check_out(self, tree):
        shutil.copy(tree / "compose.yaml", self.stack.folder)
        shutil.copy(tree / "docker/compose.yaml", self.stack.folder / "docker")
        old = {name: {"dns": NO_DNS, "image": IMAGE} for name in ("server", "replica")}
        self.stack.services = old if tree == self.release else self._services

    def start_ranks(self):
        client = (
            f"--volume={self.release}/client:/opt/released:ro",
            "--env=PYTHONPATH=/opt/released",
        )
        self.ranks = self.stack.ranks(2, options=client)
        self.train()

    def train(self):
        for rank, step in [(rank, rank.step()) for rank in self.ranks]:
            rank.train_past(max([step + STEPS, *(change["step"] for change in self.changes)]))

    def reweight(self, service):
        weights = {"code": 1, "prose": len(self.changes) + 1}
        pairs = " ".join(f"{name}={weight}" for name, weight in weights.items())
        step = self.stack.feedline(f"weights sample {pairs}", service)["step"]
        self.changes.append({"step": step, "weights": weights})

    def refusal(self, verb, service):
        done = self.stack.shell(f"docker compose exec -T {service} feedline {verb}", check=False)
        assert done.returncode, done.stdout
        return " ".join((done.stdout + done.stderr).split())

    def releases(self):
        containers = map(self.stack.container, ("server", "replica"))
        return ["old" if inspect(c)["Config"]["Image"] == IMAGE else "new" for c in containers]

    @contextmanager
    def waiting_at_most(self, seconds, what):
        firsts = [rank.step() + 1 for rank in self.ranks]
        yield
        self.train()
        records = [rank.record()[first:] for rank, first in zip(self.ranks, firsts, strict=True)]
        longest = max(entry["waited"] for record in records for entry in record)
        print(f"\nThe longest wait while {what}: {longest:.1f} s")
        assert longest <= seconds

    def stop_ranks(self):
        """Their rows must equal the replay."""
        self.train()
        docker("stop", *(rank.container for rank in self.ranks))
        assert [inspect(rank.container)["State"]["ExitCode"] for rank in self.ranks] == [0, 0]
        self.stack.check_replay(self.ranks, self.changes)


@pytest.fixture
def deployment(stack, release):
    deployment = Deployment(stack, release)
    deployment.check_out(release)
    return deployment


def test_the_servers_are_replaced_under_a_released_client_and_put_back(deployment, stack, release):
    stack.up("server replica")
    deployment.start_ranks()
    where = "import feedline; print(feedline.__file__)"
    assert "/opt/released" in docker("exec", deployment.ranks[0].container, "python", "-c", where)
    deployment.reweight("server")
    stack.shell(SAVE)

    deployment.check_out(ROOT)
    *first_commands, last_command = REPLACE_SERVERS.splitlines()
    with deployment.waiting_at_most(LONGEST_WAIT, "the replica is replaced"):
        stack.shell("\n".join(first_commands))
    assert deployment.releases() == ["old", "new"]

    deployment.reweight("replica")
    deployment.reweight("server")
    for verb in NEW_CHANGES:
        said = deployment.refusal(verb, "replica")
        assert "release 0.1.0" in said, said
        assert "Upgrade" in said
    ids = [change["id"] for change in stack.feedline("history sample", "replica")]
    assert ids == [1, 2, 3]

    with deployment.waiting_at_most(LONGEST_WAIT, "the server is replaced"):
        stack.shell(last_command)
    assert deployment.releases() == ["new", "new"]
    with deployment.waiting_at_most(30, "Redis moves"):
        stack.shell(MOVE_REDIS)
    redis = inspect(stack.container("redis"))
    assert [*redis["NetworkSettings"]["Networks"]] == [f"{stack.project}_store"]
    assert redis["HostConfig"]["ReadonlyRootfs"]
    deployment.reweight("server")

    deployment.check_out(release)
    with deployment.waiting_at_most(30, "the release is put back"):
        stack.shell(GO_BACK)
    assert deployment.releases() == ["old", "old"]
    deployment.reweight("server")
    deployment.stop_ranks()


def test_after_a_change_of_the_new_release_only_the_export_goes_back(deployment, stack, release):
    stack.up("server")
    deployment.start_ranks()
    deployment.reweight("server")
    stack.shell(SAVE)

    deployment.check_out(ROOT)
    with deployment.waiting_at_most(LONGEST_WAIT, "a lone server is replaced"):
        stack.shell(REPLACE_SERVERS)
    step = stack.feedline("append sample code /data/prose.jsonl")["step"]
    deployment.changes.append({"step": step, "append": {"code": [f"{stack.data}/prose.jsonl"]}})
    deployment.stop_ranks()

    deployment.check_out(release)
    old = stack.shell("docker compose run --rm --no-deps server", check=False, timeout=90)
    assert "a newer Feedline wrote it" in " ".join((old.stdout + old.stderr).split())
    deployment.check_out(ROOT)
    stack.shell(RESTORE)
    deployment.check_out(release)
    stack.shell(GO_BACK)
    deployment.changes.pop()
    deployment.start_ranks()
    deployment.stop_ranks()
