"""Each message in docs/errors.md is provoked, and the page must quote it as it comes."""

import json
import pickle
import re
import shlex
import sys
from pathlib import Path

import httpx
import pytest

from feedline import Control, FeedlineError, Loader, load
from feedline_server import embedded
from feedline_server.api.settings import Settings
from feedline_server.cli import main
from feedline_server.errors import ServerError
from tests.support import free_port
from tests.support.servers import take, write_rows

PAGE = Path(__file__).parents[1] / "docs" / "errors.md"
TOKEN, READER_TOKEN = "operator-secret", "reader-secret"


def quoted(section):
    """The messages under a heading of the page, in order and without their line breaks."""
    text = PAGE.read_text().partition(f"\n## {section}\n")[2].partition("\n## ")[0]
    return [" ".join(block.split()) for block in re.findall(r"```text\n(.*?)```", text, re.DOTALL)]


class Scene:
    """A server whose data root is the working directory, and the messages that were met there."""

    def __init__(self, folder, server, monkeypatch, capsys):
        self.folder, self.server = folder, server
        self.monkeypatch, self.capsys = monkeypatch, capsys
        self.control = Control(server.url, token=TOKEN)
        self.as_shown = {str(folder): "/data", server.address: "127.0.0.1:7470"}
        self.messages = []

    def note(self, message):
        for real, shown in self.as_shown.items():
            message = message.replace(real, shown)
        self.messages.append(" ".join(message.split()))

    def raises(self, call, *arguments, **keywords):
        with pytest.raises(FeedlineError) as caught:
            call(*arguments, **keywords)
        self.note(f"{caught.type.__name__}: {caught.value}")

    def fails(self, command):
        self.monkeypatch.setattr(sys, "argv", shlex.split(command))
        self.capsys.readouterr()
        with pytest.raises(SystemExit, match="1"):
            main()
        self.note(self.capsys.readouterr().err)

    def refuses(self, method, path, **request):
        headers = {"Authorization": f"Bearer {TOKEN}"}
        answer = httpx.request(method, self.server.url + path, headers=headers, **request)
        self.note(f"{answer.status_code}: {answer.json()['detail']}")

    def cannot_submit(self, source):
        with pytest.raises(FeedlineError) as caught:
            self.control.submit(spec("broken", sources={"web": source}))
        self.note(str(caught.value))

    def cannot_prepare(self, source, **keys):
        self.control.submit(spec("broken", sources={"web": source}, **keys))
        self.note(self.control.wait("broken")["error"])

    def cannot_start(self, *jobs, **options):
        with pytest.raises(FeedlineError) as caught, embedded(*jobs, **options):
            pass
        self.note(f"error: {caught.value}")

    def job(self, name, **keys):
        self.control.submit(spec(name, **keys))
        assert self.control.wait(name)["state"] == "ready"

    def loader(self, job, **options):
        options = {"rank": 0, "world_size": 1, "format": "numpy", "token": TOKEN} | options
        return Loader(self.server.address, job, **options)

    def unused_port(self, shown):
        self.as_shown[str(port := free_port())] = shown
        return port

    def check(self, section):
        """Compare the messages with those under a heading. There, "…" stands for any text."""
        for message, shown in zip(self.messages, quoted(section), strict=True):
            pattern = ".+".join(map(re.escape, shown.split("…")))
            assert re.fullmatch(pattern, message), f"The page should quote: {message}"


def spec(name, **keys):
    sources = {each: {"path": f"{each}.jsonl", "weight": 1} for each in ("web", "math")}
    return {"name": name, "batch_size": 10, "sources": sources} | keys


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("errors")
    for name in ("web", "math"):
        write_rows(folder, name, 100)
    options = {"token": TOKEN, "reader_token": READER_TOKEN, "data_roots": [folder]}
    with embedded(store=None, cache=folder / "cache", **options) as server:
        yield folder, server


@pytest.fixture
def scene(served, monkeypatch, capsys):
    monkeypatch.chdir(served[0])
    scene = Scene(*served, monkeypatch, capsys)
    scene.job("pretrain")
    return scene


def test_job_files(scene):
    for keys in ({"batchsize": 8}, {"mode": "pack", "tokenizer": "bytes"}):
        Path("job.yaml").write_text(json.dumps(spec("pretrain", **keys)))
        scene.fails("feedline check job.yaml")
    scene.cannot_submit({"path": "web/*.jsonl"})
    scene.cannot_submit({"path": "/home/me/web.jsonl"})
    Path("web.dat").write_text("Hello")
    scene.cannot_submit({"path": "web.dat"})
    scene.cannot_submit({"path": "web.jsonl", "transform": "clean:strip"})
    scene.check("Job files")


def test_data_in_memory(scene):
    scene.raises(load, {"text": ["Hello", "Goodbye"]}, batch_size=2, format="numpy")
    scene.raises(load, [{"label": 0}, {"label": "cat"}], batch_size=2, format="numpy")
    scene.check("Data in memory")


def test_preparation(scene):
    scene.cannot_prepare({"path": "web.jsonl"}, mode="pack", seq_len=8, tokenizer="bytes")
    for name, content in {
        "cut.jsonl": '{"id": "a"}\n{"id": "b\n{"id": "c"}\n',
        "menu.csv": "dish,price\ncrème brûlée,7\n",
        "mixed.jsonl": '{"id": 1}\n{"id": "b"}\n',
    }.items():
        Path(name).write_text(content, "windows-1252")
        scene.cannot_prepare({"path": name})
    scene.cannot_prepare({"path": "web.jsonl", "where": {"id": "none"}})
    scene.check("Preparation")


def test_connecting(scene):
    nowhere = f"127.0.0.1:{scene.unused_port('7470')}"
    scene.raises(next, Loader(nowhere, "pretrain", format="numpy", timeout=0.5))
    scene.fails(f"feedline status --url 127.0.0.1:{scene.unused_port('7471')} --timeout 0.2")
    scene.raises(next, scene.loader("pretrian"))
    scene.raises(next, scene.loader("pretrain", token="stale"))
    scene.check("Connecting")


def test_training(scene, monkeypatch):
    scene.raises(next, scene.loader("pretrain", world_size=4))
    scene.raises(pickle.dumps, scene.loader("pretrain"))
    scene.raises(next, scene.loader("pretrain", split="eval"))
    monkeypatch.setattr("feedline_server.jobs.serving.service.STALLED_TIMEOUT", 0)
    scene.job("busy")
    with scene.loader("busy") as loader:
        next(loader)
        scene.raises(next, scene.loader("busy", world_size=2))
    scene.job("short", steps=2)
    with scene.loader("short") as loader:
        list(loader)
    scene.raises(next, scene.loader("short"))
    files = [write_rows(scene.folder, f"part{n}", 10) for n in range(6)]
    source = {"path": files, "streaming": True, "window": 1}
    scene.job("streamed", sources={"web": source}, shuffle=False)
    Path(files[-1]).write_text('{"id": "edited"}\n')
    with scene.loader("streamed") as loader:
        scene.raises(take, loader, 6)
    scene.check("Training")


def test_checkpoints(scene):
    scene.job("saved")
    with scene.loader("saved", micro_batches=2) as loader:
        next(loader)
        scene.raises(loader.state_dict)
        take(loader, 9)
        state = loader.state_dict()
    scene.raises(scene.loader("saved").load_state_dict, {"model": {}, "data": state})
    scene.job("reseeded", seed=1)
    scene.raises(scene.loader("reseeded").load_state_dict, state)
    scene.control.rewind("saved", 2)
    scene.control.update_weights("saved", {"math": 2})
    scene.raises(scene.loader("saved").load_state_dict, state)
    scene.check("Checkpoints")


def test_changes(scene):
    scene.job("changed")
    with scene.loader("changed") as loader:
        take(loader, 5)
    mixture, weights = "/v1/jobs/changed/mixture", {"web": 1, "math": 2}
    scene.refuses("PUT", mixture, content=json.dumps({"weights": weights}))
    scene.refuses("PUT", mixture, json={"weights": {"web": 1}})
    scene.refuses("PUT", mixture, json={"weights": weights, "step": 2})
    with scene.loader("changed", token=READER_TOKEN) as loader:
        scene.raises(loader.change, weights)
    scene.check("Changes")


def test_starting_a_server(scene, monkeypatch):
    scene.as_shown[taken := scene.server.url.rpartition(":")[2]] = "7471"
    scene.cannot_start(http_port=int(taken))
    first = {"store": "first.db", "cache": "cache"}
    with embedded(spec("pretrain"), **first):
        pass
    scene.cannot_start(spec("pretrain", batch_size=20), **first)
    with pytest.raises(ServerError) as caught:  # Asked directly, so that nothing listens there.
        Settings(host="0.0.0.0").check_access("0.0.0.0")
    scene.note(f"error: {caught.value}")
    fresh = spec("pretrain", sources={"new": {"path": write_rows(scene.folder, "new", 10)}})
    scene.cannot_start(fresh, store=None, cache="cache", no_prepare=True)
    monkeypatch.setattr("feedline_server.api.server.STORE_TIMEOUT", 0)
    scene.cannot_start(store=f"redis://127.0.0.1:{scene.unused_port('6379')}/0")
    for file in Path().glob("first.db*"):
        file.unlink()
    scene.cannot_start(**first)
    scene.check("Starting a server")
