"""A compose stack of a test's own, on networks that lead nowhere, and ranks that read from it."""

import json
import os
import re
import shutil
import subprocess
import time
import uuid
from pathlib import Path

import yaml

from docker.replay import replay
from feedline_server.cli.demo.corpus import write_corpus
from tests.support import wait_until

ROOT = Path(__file__).parents[2]
NO_DNS = "127.0.0.1"
"""Where a container asks for names that Docker does not know."""


def run(*command, check=True, **options):
    """Run a command, and fail with all its output unless it succeeds."""
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, check=False, **options)
    assert not (check and done.returncode), f"{' '.join(words)}\n{done.stdout}{done.stderr}"
    return done


def docker(*arguments, **options):
    return run("docker", *arguments, **options).stdout.strip()


def inspect(container):
    return json.loads(docker("inspect", container))[0]


def shell_blocks(page):
    """The shell commands of a page of the manual, block by block."""
    return re.findall(
        r"^```sh\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE
    )


class Stack:
    """A copy of the checkout's Docker files in `folder`, whose `data` has the job `sample`.

    `variables` are the shell's, and `services` what compose.override.yaml says of each service.
    """

    def __init__(self, folder, images):
        self.folder, self.data, self.images = folder, folder / "data", images
        self.project = f"feedline-test-{uuid.uuid4().hex[:8]}"
        shutil.copy(ROOT / "compose.yaml", folder)
        shutil.copytree(
            ROOT / "docker", folder / "docker", ignore=shutil.ignore_patterns("secrets", ".env")
        )
        self.data.mkdir()
        write_corpus(self.data)
        shutil.copy(ROOT / "docker/sample.yaml", self.data / "job.yaml")
        self.variables = {
            "COMPOSE_PROJECT_NAME": self.project,
            "SERVER_IMAGE": images.server,
            "TRAINER_IMAGE": images.rank,
            "DATA_DIR": str(self.data),
            "JOBS": "/data/job.yaml",
            **dict.fromkeys(
                ["GRPC_PORT", "HTTP_PORT", "REPLICA_GRPC_PORT", "REPLICA_HTTP_PORT"], "0"
            ),
        }
        self.services = {name: {"dns": NO_DNS} for name in ("server", "replica", "replica-ports")}
        self.networks = {"default": {"internal": True}}
        self._containers = []

    def shell(self, script, **options):
        """Run commands as an operator would type them in the checkout."""
        override = {"services": self.services, "networks": self.networks}
        (self.folder / "compose.override.yaml").write_text(yaml.safe_dump(override))
        environment = os.environ | self.variables
        options.setdefault("stdin", subprocess.DEVNULL)
        return run("sh", "-ec", script, cwd=self.folder, env=environment, **options)

    def compose(self, arguments, **options):
        return self.shell(f"docker compose {arguments}", **options).stdout

    def up(self, services="server"):
        self.compose(f"up --detach --wait --wait-timeout 120 {services}")

    def feedline(self, arguments, service="server"):
        """Return the answer of a verb."""
        return json.loads(self.compose(f"exec -T {service} feedline {arguments} --json"))

    def containers(self, service):
        return self.compose(f"ps --all --quiet {service}").split()

    def container(self, service):
        (only,) = self.containers(service)
        return only

    def address(self, container, network="default"):
        """The host reaches a container there, though its network is internal."""
        networks = inspect(container)["NetworkSettings"]["Networks"]
        return networks[f"{self.project}_{network}"]["IPAddress"]

    def start(self, *arguments, network="default"):
        """Start a container beside the servers, which ends with the stack."""
        place = f"--network={self.project}_{network}", f"--dns={NO_DNS}"
        self._containers.append(container := docker("run", "--detach", *place, *arguments))
        return container

    def rank(self, *arguments, options=(), image=None, network="default"):
        """Start docker/rank.py. `options` are those of `docker run`."""
        script = "--volume", f"{self.folder}/docker/rank.py:/opt/rank.py:ro"
        command = image or self.images.rank, "python", "/opt/rank.py", *arguments
        return Rank(self.start("--init", *script, *options, *command, network=network))

    def ranks(self, count, *arguments, **options):
        place = "--world-size", count, *arguments
        return [self.rank("--rank", rank, *place, **options) for rank in range(count)]

    def check_replay(self, ranks, changes=()):
        """Hold every row to a new server with an empty store, and with `changes` as its schedule.

        `ranks` are one run's, in order. Paths in the changes are the host's.
        """
        records = [rank.record() for rank in ranks]
        steps = 1 + max(entry["step"] for record in records for entry in record)
        replayed = replay(self.data / "job.yaml", list(changes), steps)
        for rank, record in enumerate(records):
            first, size = record[0]["step"], len(replayed[0]) // len(ranks)
            assert [entry["step"] for entry in record] == list(range(first, first + len(record)))
            for entry in record:
                assert entry["rows"] == replayed[entry["step"]][rank * size : (rank + 1) * size]

    def close(self):
        """Remove all that carries the project's name, whichever files started it."""
        label = f"--filter=label=com.docker.compose.project={self.project}"
        for container in docker("ps", "--all", "--quiet", label).split():
            logs = run("docker", "logs", "--tail=30", container, check=False)
            print(f"{inspect(container)['Name']}:\n{logs.stdout}{logs.stderr}")
            self._containers.append(container)
        docker("rm", "--force", "--volumes", *self._containers, check=False)
        for kind in ("network", "volume"):
            docker(kind, "rm", *docker(kind, "ls", "--quiet", label).split(), check=False)


class Rank:
    """A container that runs docker/rank.py."""

    def __init__(self, container):
        self.container = container

    def record(self, tail="all"):
        """Its lines: the step, its rows and the seconds that it waited."""
        lines = docker("logs", f"--tail={tail}", self.container).splitlines()
        return [json.loads(line) for line in lines]

    def errors(self):
        return run("docker", "logs", self.container).stderr

    def step(self):
        """The last step that it was given. It must still be running."""
        assert inspect(self.container)["State"]["Running"], self.errors()
        return max((entry["step"] for entry in self.record(tail=5)), default=-1)

    def train_past(self, step, timeout=90):
        wait_until(lambda: self.step() > step or time.sleep(0.3), f"a rank past {step}", timeout)

    def kill(self):
        docker("kill", self.container)
