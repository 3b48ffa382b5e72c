"""docker/kubernetes, by way of the manual's overlay: checked by an API server, run under Docker."""

import base64
import json
import re
import shutil

import httpx
import pytest
import yaml

from tests.containers.kubernetes import PROGRAMS, Node, api_server
from tests.containers.stack import ROOT, Rank, docker, inspect, run, shell_blocks

RANK = "python", "/opt/rank.py"


def overlay_of(page):
    blocks = re.findall(
        r"^```yaml\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE
    )
    (overlay,) = (yaml.safe_load(block) for block in blocks if "docker/kubernetes" in block)
    return overlay


def build(folder, *, dask=False):
    """Write the manual's overlay into a copy of the checkout, and return its objects."""
    overlay = overlay_of("kubernetes.md")
    if dask:
        added = overlay_of("scaling.md")
        overlay |= added | {"components": overlay["components"] + added["components"]}
    shutil.copytree(ROOT / "docker/kubernetes", folder / "docker/kubernetes", dirs_exist_ok=True)
    (folder / "deploy").mkdir()
    (folder / "deploy/kustomization.yaml").write_text(yaml.safe_dump(overlay))
    built = run(PROGRAMS / "kustomize", "build", folder / "deploy")
    assert not built.stderr
    return list(yaml.safe_load_all(built.stdout))


def pods(objects):
    """Pod Security refuses only pods, and no controller is there to make them."""
    return [
        {"apiVersion": "v1", "kind": "Pod", "metadata": item["metadata"], "spec": template["spec"]}
        for item in objects
        if (template := item.get("spec", {}).get("template"))
    ]


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    """For the namespace that the manual's commands have set up."""
    folder = tmp_path_factory.mktemp("kubernetes")
    build(folder)
    with api_server(folder) as environment:
        (commands,) = shell_blocks("kubernetes.md")
        assert not run("sh", "-ec", commands, cwd=folder, env=environment).stderr
        command = "kubectl", "--namespace=training", "--warnings-as-errors"
        yield lambda *words, **options: run(*command, *words, env=environment, **options)


@pytest.fixture(scope="module")
def secret(kubectl):
    data = json.loads(kubectl("get", "secret", "feedline", "--output=json").stdout)["data"]
    return {key: base64.b64decode(value).decode() for key, value in data.items()}


def dry_run(kubectl, objects, **options):
    flags = "--dry-run=server", "--validate=strict", "--filename=-"
    return kubectl("apply", *flags, input=yaml.safe_dump_all(objects), **options)


def test_every_object_and_every_pod_passes_a_strict_dry_run(kubectl, tmp_path):
    objects = build(tmp_path, dask=True)
    said = dry_run(kubectl, objects + pods(objects)).stdout
    assert len(pods(objects)) == 4
    assert said.count("(server dry run)") == len(objects) + 4


@pytest.mark.parametrize(
    ("right", "wrong", "refusal"),
    [
        ("readinessProbe", "readynessProbe", r"unknown field .*readynessProbe"),
        ("Escalation: false", "Escalation: true", r'Forbidden.*violates PodSecurity "restricted'),
    ],
)
def test_the_dry_run_catches_a_mistake(kubectl, tmp_path, right, wrong, refusal):
    text = yaml.safe_dump(pods(build(tmp_path))).replace(right, wrong)
    refused = dry_run(kubectl, yaml.safe_load(text), check=False)
    assert refused.returncode
    assert re.search(refusal, refused.stderr)


def test_the_images_are_those_that_compose_builds(tmp_path):
    compose = (ROOT / "docker/compose.yaml").read_text()
    for pod in pods(build(tmp_path, dask=True)):
        registry, image = pod["spec"]["containers"][0]["image"].split("/")
        assert registry == "registry.example.com"
        assert f":-{image}}}" in compose


def start_redis(stack):
    flags = "--requirepass PASSWORD --appendonly yes --appendfsync always"
    return stack.start("--network-alias=redis", "redis:7.2-alpine", "redis-server", *flags.split())


def start_server(node):
    server = node.start("Deployment", "feedline")
    server.wait_for("startup")
    server.wait_for("readiness")
    return server


def check_replay(stack, server, rank):
    """The sample's text is Python's own, so the image's differs from the host's."""
    docker("cp", f"{server.container}:/opt/sample/.", stack.data)
    stack.check_replay([rank])


def test_the_pods_train_through_an_outage_of_redis_and_a_rollout(stack, secret):
    node = Node(stack, build(stack.folder), secret)
    redis = start_redis(stack)
    old = start_server(node)
    trainer = node.start("Job", "feedline-trainer", RANK)
    rank = Rank(trainer.container)
    rank.train_past(25, timeout=300)
    assert trainer.execute("ls", "/etc/feedline") == "reader_token"
    assert "tiny.pt" in trainer.execute("ls", "/checkpoints")
    assert "sample" in old.execute("feedline", "status")
    assert httpx.get(f"http://{old.address}:7471/v1/jobs", trust_env=False).status_code == 401
    assert {json.loads(line)["level"].lower() for line in old.log().splitlines()} == {"info"}

    docker("stop", redis)
    old.wait_for("readiness", passing=False)
    assert old.passes("liveness")
    docker("start", redis)
    old.wait_for("readiness")

    new = start_server(node)
    assert old.delete() == 0
    rank.train_past(rank.step() + 300)
    assert new.passes("liveness")
    assert secret["token"] not in json.dumps(inspect(new.container)) + old.log()
    check_replay(stack, new, rank)


def test_a_server_passes_its_probes_while_it_waits_for_dask_to_prepare(stack, secret):
    node = Node(stack, build(stack.folder, dask=True), secret)
    start_redis(stack)
    node.start("Deployment", "feedline-scheduler")
    server = start_server(node)
    assert server.passes("liveness")
    assert "preparing" in server.execute("feedline", "status")

    node.start("Deployment", "feedline-worker")
    rank = Rank(node.start("Job", "feedline-trainer", RANK).container)
    rank.train_past(25, timeout=300)
    check_replay(stack, server, rank)

    copy = "cp /opt/sample/* /shared/data; sed -i s/sample/own/ /shared/data/job.yaml"
    server.execute("sh", "-ec", copy)
    submitted = server.execute("feedline", "submit", "/data/job.yaml", "--json")
    assert json.loads(submitted)["state"] == "ready"
