"""A real Kubernetes API server without nodes, and Docker in the place of a node."""

import contextlib
import json
import os
import secrets
import subprocess
import time

import httpx
import yaml

from tests.containers.stack import ROOT, docker, inspect, run
from tests.support import free_port, wait_until

PROGRAMS = ROOT / ".venv-cluster/bin"
"""`make containers` installs them."""


@contextlib.contextmanager
def api_server(folder):
    """Yield an environment in which `kubectl` knows this server and no other."""
    store, peer, port = (free_port() for _ in range(3))
    key, token = folder / "accounts.key", secrets.token_hex()
    run("openssl", "genrsa", "-out", key)
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    etcd = {
        "data-dir": folder / "etcd",
        "listen-client-urls": f"http://127.0.0.1:{store}",
        "advertise-client-urls": f"http://127.0.0.1:{store}",
        "listen-peer-urls": f"http://127.0.0.1:{peer}",
    }
    api = {
        "etcd-servers": f"http://127.0.0.1:{store}",
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "secure-port": port,
        "cert-dir": folder,
        "token-auth-file": folder / "tokens.csv",
        "service-account-issuer": "test",
        "service-account-key-file": key,
        "service-account-signing-key-file": key,
        "service-cluster-ip-range": "10.96.0.0/24",
        "disable-admission-plugins": "ServiceAccount",  # No controller is there to make one.
    }
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "apiserver.crt"}
    config = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "config").write_text(yaml.safe_dump(config))
    path = f"{PROGRAMS}:{os.environ['PATH']}"
    environment = {"PATH": path, "HOME": str(folder), "KUBECONFIG": str(folder / "config")}

    def is_ready():
        asked = run("kubectl", "get", "--raw=/readyz", env=environment, check=False)
        return asked.returncode == 0 or time.sleep(0.5)

    with contextlib.ExitStack() as cleanup:
        for name, flags in (("etcd", etcd), ("kube-apiserver", api)):
            command = [PROGRAMS / name, *(f"--{flag}={value}" for flag, value in flags.items())]
            process = cleanup.enter_context(subprocess.Popen(command, env=environment))
            cleanup.callback(process.kill)
        wait_until(is_ready, "the API server", 120)
        yield environment


class Node:
    """Starts the pods of built manifests as containers on a stack's network, as a kubelet would."""

    def __init__(self, stack, objects, secret):
        self.stack, self.secret = stack, secret
        self.objects = {(item["kind"], item["metadata"]["name"]): item for item in objects}
        self.services = [item for item in objects if item["kind"] == "Service"]
        self._label = f"--label=com.docker.compose.project={stack.project}"
        docker("network", "create", "--internal", self._label, f"{stack.project}_default")

    def start(self, kind, name, command=None):
        """Start a workload's pod, with another `command` if given."""
        template = self.objects[kind, name]["spec"]["template"]
        pod, labels = template["spec"], template.get("metadata", {}).get("labels", {})
        (container,) = pod["containers"]
        images = {"feedline": self.stack.images.server, "feedline-trainer": self.stack.images.rank}
        volumes = {volume["name"]: volume for volume in pod["volumes"]}
        group = pod["securityContext"].get("fsGroup", 0)
        started = self.stack.start(
            self._label,
            "--no-healthcheck",
            *_security(pod["securityContext"], container["securityContext"]),
            *(f"--env={name}={value}" for name, value in self._variables(container).items()),
            *(self._mount(use, volumes[use["name"]], group) for use in container["volumeMounts"]),
            *(
                f"--network-alias={service['metadata']['name']}"
                for service in self.services
                if service["spec"]["selector"].items() <= labels.items()
            ),
            images[container["image"].rpartition("/")[2].partition(":")[0]],
            *(command or container.get("command", [])),
            *container.get("args", []),
        )
        return Pod(started, container, self.stack.address(started))

    def _variables(self, container):
        """Those for Services are included, which a pod gets if `enableServiceLinks` is dropped."""
        variables = {}
        for service in self.services:
            prefix = service["metadata"]["name"].upper().replace("-", "_")
            name, port = (service["spec"]["ports"][0][key] for key in ("name", "port"))
            url, tcp = f"tcp://127.0.0.1:{port}", f"PORT_{port}_TCP"
            links = {
                **dict.fromkeys(["SERVICE_HOST", f"{tcp}_ADDR"], "127.0.0.1"),
                **dict.fromkeys(["SERVICE_PORT", f"SERVICE_PORT_{name.upper()}"], port),
                "PORT": url,
                tcp: url,
                f"{tcp}_PORT": port,
                f"{tcp}_PROTO": "tcp",
            }
            variables |= {f"{prefix}_{link}": value for link, value in links.items()}
        for source in container.get("envFrom", []):
            if "configMapRef" in source:
                variables |= self.objects["ConfigMap", source["configMapRef"]["name"]]["data"]
            else:
                assert source["secretRef"]["optional"]
        return variables | {entry["name"]: entry["value"] for entry in container.get("env", [])}

    def _mount(self, use, volume, group):
        """A claim or a Secret belongs to root, and only the pod's `fsGroup` has a way in."""
        if "emptyDir" in volume:
            return f"--tmpfs={use['mountPath']}"
        if secret := volume.get("secret"):
            keys = secret.get("items") or [{"key": key, "path": key} for key in self.secret]
            files = {item["path"]: self.secret[item["key"]] for item in keys}
            name, mode = "-".join(files), secret["defaultMode"]
        else:
            name, files, mode = volume["persistentVolumeClaim"]["claimName"], {}, 0
            assert ("PersistentVolumeClaim", name) in self.objects
        name = docker("volume", "create", self._label, f"{self.stack.project}_{name}")
        subpath = use.get("subPath", ".")
        root = (
            "--rm",
            "--network=none",
            "--user=0",
            f"--volume={name}:/mnt:nocopy",
            "--workdir=/mnt",
        )
        fill = "python", "-c", _FILL, json.dumps([files, mode, group, subpath])
        docker("run", *root, self.stack.images.rank, *fill)
        access = "ro" if use.get("readOnly") else "rw"
        folder = docker("volume", "inspect", "--format={{.Mountpoint}}", name)
        return f"--volume={folder}/{subpath}:{use['mountPath']}:{access}"


_FILL = """
import json, os, pathlib, sys
files, mode, group, subpath = json.loads(sys.argv[1])
os.makedirs(subpath, exist_ok=True)
os.chown(subpath, 0, group)
os.chmod(subpath, 0o2770)
for name in files.keys() - os.listdir():
    pathlib.Path(name).write_text(files[name])
    os.chmod(name, mode)
"""


def _security(pod, container):
    yield f"--user={pod['runAsUser']}:{pod['runAsGroup']}"
    if "fsGroup" in pod:
        yield f"--group-add={pod['fsGroup']}"
    yield f"--read-only={container['readOnlyRootFilesystem']}"
    yield f"--security-opt=no-new-privileges={not container['allowPrivilegeEscalation']}"
    yield from (f"--cap-drop={name}" for name in container["capabilities"]["drop"])


class Pod:
    def __init__(self, container, spec, address):
        self.container, self.spec, self.address = container, spec, address

    def passes(self, kind):
        """Try the `startup`, `liveness` or `readiness` probe once."""
        probe = self.spec[f"{kind}Probe"]
        ports = {port["name"]: port["containerPort"] for port in self.spec["ports"]}
        url = "http://{}:{}{}".format(
            self.address, ports[probe["httpGet"]["port"]], probe["httpGet"]["path"]
        )
        try:
            return httpx.get(url, timeout=probe["timeoutSeconds"], trust_env=False).is_success
        except httpx.TransportError:
            return False

    def wait_for(self, kind, passing=True):
        what = f"the {kind} probe to give {passing}"

        def has_turned():
            assert inspect(self.container)["State"]["Running"], self.log()
            return self.passes(kind) == passing or time.sleep(0.3)

        wait_until(has_turned, what, 120)

    def execute(self, *command, **options):
        return docker("exec", "--interactive", self.container, *command, **{"input": ""} | options)

    def log(self):
        logs = run("docker", "logs", self.container)
        return logs.stdout + logs.stderr

    def delete(self):
        """Return the exit code."""
        self.execute(*self.spec["lifecycle"]["preStop"]["exec"]["command"])
        docker("stop", self.container)
        return int(docker("wait", self.container))
