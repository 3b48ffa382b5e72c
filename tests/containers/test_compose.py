"""The plain stack, set up in the ways that the manual describes and that operators try."""

import json

import httpx
import pytest

from tests.containers.stack import ROOT, docker, inspect, run
from tests.support import wait_until

OLDEST_COMPOSE = ROOT / ".venv-compose/bin/docker-compose"
_CONNECT = "import socket, sys; socket.create_connection((sys.argv[1], 6379), 2)"


def status_code(stack, token=None):
    url = f"http://{stack.address(stack.container('server'))}:7471/v1/jobs"
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return httpx.get(url, headers=headers, trust_env=False).status_code


def refusal(stack):
    """What a server says that does not start."""
    done = stack.shell("docker compose run --rm server", check=False, timeout=90)
    assert done.returncode == 1
    return " ".join((done.stdout + done.stderr).split())


def test_any_user_runs_it_with_a_read_only_root_and_stops_it_in_mid_preparation(stack):
    stack.services["server"]["user"] = "1000710000:0"
    stack.up()
    server = stack.container("server")
    for container in (server, stack.container("redis")):
        host = inspect(container)["HostConfig"]
        assert (host["ReadonlyRootfs"], host["CapDrop"]) == (True, ["ALL"])
        assert host["LogConfig"]["Config"]["max-size"]
    [rank] = stack.ranks(1)
    rank.train_past(20)
    stack.check_replay([rank])

    version = inspect(server)["Config"]["Labels"]["org.opencontainers.image.version"]
    metrics = httpx.get(f"http://{stack.address(server)}:7471/metrics", trust_env=False).text
    assert f'version="{version}"' in metrics
    assert version in stack.compose("logs server")

    text = (stack.data / "code.jsonl").read_text()
    with (stack.data / "large.jsonl").open("w") as file:
        file.writelines(text for _ in range(200))
    stack.feedline("add sample large large.jsonl weight=1 --no-wait")
    wait_until(lambda: "executors.worker" in docker("top", server), "a worker")
    assert "preparing" in json.dumps(stack.feedline("history sample"))
    docker("stop", "--time=5", server, stack.container("redis"))
    assert [inspect(each)["State"]["ExitCode"] for each in (server, stack.container("redis"))] == [
        0,
        0,
    ]


@pytest.mark.parametrize("compose", ["docker compose", OLDEST_COMPOSE], ids=["new", "oldest"])
def test_an_env_file_and_an_override_reach_the_servers(stack, compose):
    settings = {"FEEDLINE_TOKEN": "secret", "HF_TOKEN": "hub", "FEEDLINE_LOG_FORMAT": "json"}
    lines = [f"{name}={value}" for name, value in settings.items()]
    (stack.folder / ".env").write_bytes("\r\n".join([*lines, "REDIS_PASSWORD='a b@c/$d'"]).encode())
    stack.services["server"]["hostname"] = "overridden"
    stack.shell(f"{compose} up --detach --wait")
    config = inspect(stack.container("server"))["Config"]
    assert set(lines) < set(config["Env"])
    assert config["Hostname"] == "overridden"
    assert (status_code(stack), status_code(stack, "secret")) == (401, 200)
    assert stack.feedline("status sample")["name"] == "sample"
    assert "NOAUTH" in stack.compose("exec -T redis redis-cli ping")


def test_the_inner_file_takes_the_token_from_the_roots_env_file(stack):
    (stack.folder / ".env").write_text("FEEDLINE_TOKEN=secret\n")
    stack.compose("-f docker/compose.yaml -f compose.override.yaml up --detach --wait")
    assert (status_code(stack), status_code(stack, "secret")) == (401, 200)


def test_publishing_beyond_loopback_needs_a_token(stack):
    stack.variables["BIND"] = "0.0.0.0"
    assert "FEEDLINE_TOKEN" in (said := refusal(stack))
    assert "BIND" in said


def test_a_data_folder_must_exist_and_be_readable(stack):
    stack.variables["DATA_DIR"] = "./data"
    assert "docker/data" in stack.shell("docker compose up --detach", check=False).stderr
    assert not (stack.folder / "docker/data").exists()

    stack.variables["DATA_DIR"] = str(stack.data)
    stack.data.chmod(0o750)
    said = refusal(stack)
    assert [word for word in ("/data", "10001", "group_add") if word not in said] == []
    stack.services["server"]["group_add"] = [str(stack.data.stat().st_gid)]
    stack.up()
    [rank] = stack.ranks(1)
    rank.train_past(0)


def test_an_edited_job_file_leaves_the_stored_job_served(stack):
    stack.up()
    [rank] = stack.ranks(1)
    rank.train_past(0)
    job = stack.data / "job.yaml"
    job.write_text((before := job.read_text()).replace("batch_size: 16", "batch_size: 32"))
    stack.compose("restart server")
    stack.up()
    rank.train_past(stack.feedline("status sample")["horizon"])
    assert "served as it is stored" in stack.compose("logs server")
    job.write_text(before)
    stack.check_replay([rank])


def test_replicas_scale_and_only_they_reach_redis(stack):
    stack.compose("--profile replica up --detach --wait --scale replica=2")
    first, second = stack.containers("replica")
    [rank] = stack.ranks(1, "--address=replica-ports:7470")
    for replica in (first, second):
        docker("stop", replica)
        rank.train_past(stack.feedline("status sample")["horizon"])
        docker("start", replica)
        stack.compose("--profile replica up --detach --wait --scale replica=2")
    stack.check_replay([rank])
    redis = stack.address(stack.container("redis"), "store")
    docker("exec", first, "python", "-c", _CONNECT, redis)
    assert run(
        "docker", "exec", rank.container, "python", "-c", _CONNECT, redis, check=False
    ).returncode


def test_ports_are_published_on_loopback_where_the_first_release_had_them(stack):
    for name in [name for name in stack.variables if name.endswith("_PORT")]:
        del stack.variables[name]
    services = json.loads(stack.compose("--profile replica config --format json"))["services"]
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert sorted((port["host_ip"], port["published"], port["target"]) for port in ports) == [
        ("127.0.0.1", "7470", 7470),
        ("127.0.0.1", "7471", 7471),
        ("127.0.0.1", "7472", 7470),
        ("127.0.0.1", "7473", 7471),
    ]


def test_a_slow_answer_to_the_health_check_logs_nothing(stack):
    stack.up()
    server, check = stack.container("server"), ("python", "/opt/healthcheck.py")
    signal = "import os, psutil; [p.{}() for p in psutil.process_iter() if p.ppid() == 1]"
    docker("exec", server, "python", "-c", signal.format("suspend"))
    assert "No answer" in run("docker", "exec", server, *check, check=False).stderr
    docker("exec", server, "python", "-c", signal.format("resume"))
    docker("exec", server, *check)
    assert "Invalid HTTP" not in stack.compose("logs server")
    stack.compose("stop redis")
    assert run("docker", "exec", server, *check, check=False).returncode == 1


def test_a_change_to_the_source_keeps_the_layer_of_the_dependencies(images, tmp_path):
    files = run("git", "ls-files", "-z", cwd=ROOT).stdout
    run("sh", "-c", f"tar --null -cT - | tar -xC '{tmp_path}'", input=files, cwd=ROOT)
    (tmp_path / "server/feedline_server/added.py").write_text("")
    changed = docker("build", "--quiet", "--file=docker/Dockerfile", ".", cwd=tmp_path)
    try:
        docker(
            "run", "--rm", "--network=none", changed, "python", "-c", "import feedline_server.added"
        )
        before, after = (inspect(image)["RootFS"]["Layers"] for image in (images.server, changed))
        assert len(set(after) - set(before)) == 1
    finally:
        docker("image", "rm", "--no-prune", changed)
