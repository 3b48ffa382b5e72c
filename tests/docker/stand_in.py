"""Stands in for `docker compose`, and runs each service as a process on loopback.

Commands, settings, volumes and health checks come from the compose file and the Dockerfiles.
Paths in a container become folders under STAND_IN_FOLDER, host names become the ports in its
ports.json, and this Python plays the images' own. It has no users, networks or restart policies.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from tests.docker.files import ROOT, instructions, services
from tests.support import wait_until


class Container:
    def __init__(self, project, name):
        self.project, self.name = project, name
        self.services = services(os.environ)
        self.service = self.services[name]
        self.ports = json.loads((project.parent / "ports.json").read_text())
        self.root = project / name
        self.log = self.root / "log"
        self.paths = {"/opt": self.root / "opt"}
        for mount in self.service["volumes"]:
            source, target = mount.split(":")[:2]
            self.paths[target] = (
                ROOT / "docker" if "/" in source else project / "volumes"
            ) / source

    def build(self):
        for folder in self.paths.values():
            folder.mkdir(parents=True, exist_ok=True)
        for line in instructions(self.service, "COPY"):
            if not line.startswith("--from"):
                source, target = self.translate(line).split()
                Path(target).parent.mkdir(exist_ok=True)
                shutil.copy(ROOT / source, target)
        for line in instructions(self.service, "RUN"):
            if line.startswith("python "):
                assert self.spawn(shlex.split(line)).wait() == 0, line

    def start(self):
        if is_running(self.root):
            return
        if "command" in self.service:
            command = shlex.split(self.service["command"])
        else:
            command = json.loads(instructions(self.service, "CMD")[0])
        if command[0] == "redis-server":
            command += ["--bind", "127.0.0.1", "--port", str(self.ports[self.name]["6379"])]
        with self.log.open("ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            pid = self.spawn(command, start_new_session=True, **streams).pid
        (self.root / "pid").write_text(json.dumps([pid, psutil.Process(pid).create_time()]))

    def is_healthy(self):
        assert is_running(self.root), self.log.read_text()
        if "healthcheck" in self.service:
            _, line = self.service["healthcheck"]["test"]
            client = f"redis-cli -p {self.ports[self.name]['6379']}"
            command = ["sh", "-c", line.replace("redis-cli", client)]
        else:
            (line,) = instructions(self.service, "HEALTHCHECK")
            command = json.loads(line.partition(" CMD ")[2])
        return self.spawn(command, stderr=subprocess.DEVNULL).wait() == 0

    def spawn(self, command, **options):
        # /data is the working directory of Redis's image.
        (folder,) = instructions(self.service, "WORKDIR") or ["/data"]
        command = [self.translate(word) for word in command]
        return subprocess.Popen(command, cwd=self.paths[folder], env=self.environment(), **options)

    def environment(self):
        words = shlex.split(" ".join(instructions(self.service, "ENV")))
        given = dict(word.split("=", 1) for word in words) | self.service.get("environment", {})
        found = {name: self.translate(value or "") for name, value in given.items()}
        found["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        found["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        if "7470" in (ports := self.ports.get(self.name, {})):
            found["FEEDLINE_GRPC_PORT"] = str(ports["7470"])
            found["FEEDLINE_HTTP_PORT"] = str(ports["7471"])
            found["FEEDLINE_URL"] = f"127.0.0.1:{ports['7471']}"
        return found

    def translate(self, text):
        """Turn a container's paths and addresses into this machine's."""
        paths = rf"(?<![\w/])({'|'.join(self.paths)})\b"
        text = re.sub(paths, lambda match: str(self.paths[match[0]]), text)
        text = re.sub(r"\b([a-z]+):(\d{4})\b", lambda match: self.resolve(*match.groups()), text)
        return text.replace("0.0.0.0", "127.0.0.1")

    def resolve(self, host, port):
        names = [
            name for name, service in self.services.items() if host in (name, *aliases(service))
        ]
        assert names, f"No service is called {host}."
        return ",".join(f"127.0.0.1:{self.ports[name][port]}" for name in names)


def aliases(service):
    return service.get("networks", {}).get("default", {}).get("aliases", [])


def is_running(root):
    """Return the id of a container's process, if that very process lives."""
    with suppress(FileNotFoundError, psutil.NoSuchProcess):
        pid, born = json.loads((root / "pid").read_text())
        process = psutil.Process(pid)
        if abs(process.create_time() - born) < 2 and process.status() != psutil.STATUS_ZOMBIE:
            return pid
    return None


def kill(root):
    if pid := is_running(root):
        os.killpg(pid, signal.SIGKILL)
        wait_until(lambda: not is_running(root), f"{root.name} to die")


def up(containers, names, *, wait, with_dependencies):
    for name in names:
        if with_dependencies:
            needed = containers[name].service.get("depends_on", {})
            up(containers, needed, wait=True, with_dependencies=True)
        containers[name].start()
    for name in names if wait else ():
        wait_until(containers[name].is_healthy, f"{name} to be healthy", timeout=90)


def parse_arguments():
    parser = argparse.ArgumentParser(prog="docker")
    parser.add_argument("plugin", choices=["compose"])
    parser.add_argument("--project-name", default="feedline")
    parser.add_argument("--file", choices=["docker/compose.yaml"])
    parser.add_argument("--profile", action="append", default=[])
    verbs = parser.add_subparsers(dest="verb", required=True)
    for name, switches, options in (
        ("version", [], []),
        ("build", [], []),
        ("up", ["--detach", "--wait", "--no-deps"], []),
        ("exec", ["-T"], []),
        ("kill", [], ["--signal"]),
        ("logs", [], ["--tail"]),
        ("down", ["--volumes"], ["--rmi", "--timeout"]),
    ):
        verb = verbs.add_parser(name)
        for switch in switches:
            verb.add_argument(switch, action="store_true")
        for option in options:
            verb.add_argument(option)
        verb.add_argument("words", nargs=argparse.REMAINDER)
    return parser.parse_args()


def act_on(container, args):
    if args.verb == "build":
        container.build()
    elif args.verb == "kill":
        assert args.signal == "SIGKILL"
        assert is_running(container.root), f"{container.name} is not running."
        kill(container.root)
    elif args.verb == "logs" and container.log.exists():
        for line in container.log.read_text().splitlines()[-int(args.tail or 0) :]:
            print(f"{container.name} | {line}")
    elif args.verb == "down":
        kill(container.root)


def main():
    args = parse_arguments()
    project = Path(os.environ["STAND_IN_FOLDER"]) / args.project_name
    containers = {
        name: Container(project, name)
        for name, service in services(os.environ).items()
        if set(service.get("profiles", [])) <= set(args.profile)
    }
    names = args.words or list(containers)
    if args.verb == "up":
        up(containers, names, wait=args.wait, with_dependencies=not args.no_deps)
    elif args.verb == "exec":
        container = containers[names[0]]
        assert is_running(container.root), f"{container.name} is not running."
        sys.exit(container.spawn(args.words[1:]).wait())
    else:
        for name in names:
            act_on(containers[name], args)
    if args.verb == "down" and args.volumes:
        shutil.rmtree(project / "volumes")


if __name__ == "__main__":
    main()
