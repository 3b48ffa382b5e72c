"""docs/backup.md, followed for each loss while a rank trains."""

import json

from tests.containers.stack import docker, inspect, shell_blocks
from tests.support import wait_until

BACKUP, EVERYTHING, REDIS, CACHE = shell_blocks("backup.md")


class Training:
    """A rank with a checkpoint on the host, and the changes that it has met."""

    def __init__(self, stack, options=()):
        (folder := stack.folder / "checkpoints").mkdir()
        folder.chmod(0o777)
        self.stack, self.changes, self.file = stack, [], folder / "rank.json"
        self.options = [*options, f"--volume={folder}:/saved"]
        self.rank = self._start()
        self.rank.train_past(0)

    def add(self, name):
        """Add a source, and train until a checkpoint rests on it."""
        path = self.stack.data / f"{name}.jsonl"
        path.write_text(
            "".join(json.dumps({"text": f"{name} {n} " * 9}) + "\n" for n in range(999))
        )
        step = self.stack.feedline(f"add sample {name} {path.name} weight=2")["step"]
        self.changes.append({"step": step, "sources": {name: {"path": str(path), "weight": 2}}})
        self.rank.train_past(step + 25)

    def resume(self):
        """Start a new rank in place of the last, and hold both to the replay."""
        docker("kill", self.rank.container, check=False)
        self.stack.check_replay([self.rank], self.changes)
        step = json.loads(self.file.read_text())["step"]
        self.rank = self._start()
        self.rank.train_past(step + 40)
        assert self.rank.record()[0]["step"] == step > self.changes[-1]["step"]
        self.stack.check_replay([self.rank], self.changes)

    def _start(self):
        return self.stack.rank("--checkpoint=/saved/rank.json", options=self.options)


def lose(stack, *volumes):
    """Remove the stack's containers and some of its volumes. The rank is left to find out."""
    stack.compose("rm --stop --force")
    docker("volume", "rm", *(f"{stack.project}_{volume}" for volume in volumes))


def test_every_loss_on_the_plain_stack(stack):
    # The image's own job lies outside the data root. The replay needs a copy of its files.
    del stack.variables["JOBS"]
    stack.up()
    docker("cp", f"{stack.container('server')}:/opt/sample/.", stack.data)
    for number in range(4):
        text = (stack.data / "job.yaml").read_text().replace("name: sample", f"name: job{number}")
        (stack.data / f"job{number}.yaml").write_text(text)
        stack.feedline(f"submit job{number}.yaml")
    training = Training(stack)
    training.add("first")
    stack.shell(BACKUP)
    training.rank.train_past(training.rank.step() + 40)

    lose(stack, "cache", "redis")
    stack.up()
    assert [(job["name"], job["cursor"]) for job in stack.feedline("status")] == [("sample", 0)]
    assert "nothing was written" in stack.shell(BACKUP, check=False).stderr
    stack.shell(EVERYTHING)
    training.resume()

    training.add("second")
    lose(stack, "redis")
    stack.compose("up --detach")
    wait_until(lambda: inspect(stack.container("server"))["RestartCount"], "a refusal", 60)
    assert "feedline restore /var/lib/feedline/cache/jobs/" in stack.compose("logs server")
    stack.shell(REDIS)
    training.resume()

    lose(stack, "cache")
    stack.shell(CACHE)
    training.resume()
    assert [job["state"] for job in stack.feedline("status")] == ["ready"] * 5


def test_the_loss_of_everything_in_production(stack):
    secrets, start, _ = shell_blocks("production.md")
    del stack.variables["DATA_DIR"], stack.variables["JOBS"]
    stack.variables |= {"REPLICAS": "1", "BIND": "127.0.0.1"}
    stack.networks["dask"] = {"internal": True}
    stack.shell(secrets)
    start = start.replace("production.yaml", "production.yaml:compose.override.yaml")
    stack.shell(start.replace("/path/to/data", str(stack.data)))
    mounts = [
        f"--volume={stack.folder}/docker/secrets/{n}:/{n}:ro" for n in ("ca.crt", "reader_token")
    ]
    settings = ["--env=FEEDLINE_TLS=/ca.crt", "--env=FEEDLINE_READER_TOKEN_FILE=/reader_token"]
    training = Training(stack, [*mounts, *settings])
    training.add("first")
    stack.shell(BACKUP)

    lose(stack, "cache", "redis")
    stack.shell(EVERYTHING)
    training.resume()
