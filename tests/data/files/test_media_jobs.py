"""Media files and tars through a real server: local, in a bucket and on the Hub."""

import io
import os

import pytest
import yaml

from feedline import Control
from tests.data.media.test_webdataset import tar_of
from tests.manual.pages import ROOT, blocks
from tests.support import wait_until
from tests.support.hub import StandInHub
from tests.support.service import Service

IMAGES = {f"{label}/{n}.jpg": b"\xff\xd8\0%d" % n for label in ("cat", "dog") for n in range(4)}


@pytest.fixture(scope="module")
def stand_in():
    with StandInHub() as stand_in:
        yield stand_in


@pytest.fixture(scope="module")
def service(bucket, stand_in, tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    env |= {"HF_ENDPOINT": stand_in.url, "HF_HOME": str(folder / "home")}
    with Service(folder, env=env | {"FEEDLINE_DATA_ROOT": f"s3://corpus/ {folder}"}) as service:
        yield service


@pytest.fixture
def put(service, bucket, stand_in, tmp_path):
    """Stores files in some place, and returns the keys of a source that reads them."""

    def put(place, files, name=tmp_path.name, pattern=""):
        if place == "hub":
            stand_in.push(f"org/{name}", files)
            return {"hub": f"org/{name}"}
        for path, content in files.items():
            if place == "s3":
                bucket.put(f"{name}/{path}", content)
            else:
                (target := service.folder / name / path).parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(content)
        return {"path": f"{'s3://corpus' if place == 's3' else service.folder}/{name}/{pattern}"}

    return put


def job_of(service, source, **keys):
    return service.job(sources={"a": {"weight": 1, **source, **keys}})


def first_step(service, job, *columns):
    with service.loader(job, observe=True, start_step=0) as loader:
        batch = next(loader)
    return sorted(zip(*(batch[column] for column in columns), strict=True))


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("place", ["local", "s3", "hub"])
def test_files_and_tars_reach_the_loader(service, put, place, streaming):
    job = job_of(service, put(place, IMAGES | {"README.md": b"# Pets"}), streaming=streaming)
    expected = [(path, content, path[:3]) for path, content in IMAGES.items()]
    assert first_step(service, job, "path", "bytes", "label") == expected
    assert service.status(job)["classes"] == ["cat", "dog"]

    members = list(IMAGES.items())
    tars = {f"s-0{n}.tar": tar_of(members[4 * n :][:4]) for n in range(2)}
    job = job_of(service, put(place, tars, "tars", "s-{00..01}.tar"), streaming=streaming)
    assert first_step(service, job, "__key__", "jpg") == [(p[:-4], c) for p, c in members]


@pytest.mark.parametrize("place", ["s3", "hub"])
def test_remote_metadata_is_read_and_an_edit_of_it_is_noticed(service, put, place):
    for text in ("old", "new"):
        table = "file_name,text\n" + "".join(f"{path},{text}\n" for path in IMAGES)
        job = job_of(service, put(place, IMAGES | {"metadata.csv": table.encode()}))
        assert first_step(service, job, "path", "text") == [(path, text) for path in IMAGES]


def test_a_hub_dataset_has_splits(service, put):
    files = {f"{split}/{path}": split.encode() for split in ("train", "test") for path in IMAGES}
    job = job_of(service, put("hub", files), eval_split="test")
    assert first_step(service, job, "bytes", "label") == [(b"train", p[:3]) for p in IMAGES]
    assert service.status(job)["sources"]["a"]["eval_samples"] == 8


def test_a_step_shows_the_size_of_bytes(service, put):
    job = job_of(service, put("local", {f"cat/{n}.png": b"\x89PNG" * 300 for n in range(8)}))
    for query in ("", "?full=true"):
        answer = service.rest("GET", f"/v1/jobs/{job}/steps/0{query}").text
        assert "{'bytes': <1,200 bytes>, 'path': 'cat/0.png', 'label': 'cat'}" in answer
        assert "PNG" not in answer


def test_an_append_takes_a_new_folder_and_refuses_a_grown_one(service, put):
    source = put("local", IMAGES)
    job, control = job_of(service, source), Control(service.url)

    def append(path):
        control.append(job, "a", path)
        wait_until(lambda: all(c["state"] != "preparing" for c in control.changes(job)), "it")
        return max(control.changes(job), key=lambda change: change["id"])

    assert append(source["path"])["appended"] == {"a": 0}
    put("local", {"cat/9.jpg": b"new"})
    assert "cannot tell which of those" in append(source["path"])["error"]
    assert append(put("local", {"ant/1.jpg": b"new"}, "more")["path"])["appended"] == {"a": 1}
    assert service.status(job)["classes"] == ["cat", "dog"]


def test_the_manual_decodes_a_folder(service, put):
    image = pytest.importorskip("PIL.Image")
    colours, files = {"cat": (255, 0, 0), "dog": (0, 0, 255)}, {}
    for label, colour in colours.items():
        image.new("RGB", (2, 2), colour).save(sink := io.BytesIO(), "png")
        files |= {f"train/{label}/{n}.png": sink.getvalue() for n in range(16)}
    put("local", files | {"test/dog/7.png": sink.getvalue()}, "pets")
    first = {block.language: block.code for block in reversed(blocks(ROOT / "docs/media.md"))}
    job = yaml.safe_load(first["yaml"].replace("pets/", f"{service.folder}/pets/"))
    assert service.submit(job)["state"] == "ready"
    code, names = first["python"].replace("http://localhost:7471", service.url), {}
    exec(code.replace("localhost:7470", service.address), names)
    assert names["classes"] == list(colours)
    pairs = zip(names["batch"]["labels"], names["batch"]["images"], strict=True)
    assert {(n, each.getpixel((0, 0))) for n, each in pairs} == set(enumerate(colours.values()))
