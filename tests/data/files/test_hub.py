"""`hub` sources, against a stand-in for the Hub."""

import gzip
import io
import json
import os
import random
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from feedline_server.data import PathResolver
from feedline_server.data.files import hub, retry
from feedline_server.errors import DataError, Unreachable
from feedline_server.spec.source import SourceSpec
from tests.data.files.test_download import downloaded
from tests.support import wait_until
from tests.support.hub import TOKEN, StandInHub
from tests.support.servers import replay
from tests.support.service import Service

ROW = '{"id": "a"}\n'


def ids(prefix, count=8):
    return [f"{prefix}.{row}" for row in range(count)]


def jsonl(prefix):
    return "".join(json.dumps({"id": id_}) + "\n" for id_ in ids(prefix))


def parquet(prefix):
    sink = io.BytesIO()
    pq.write_table(pa.table({"id": ids(prefix)}), sink)
    return sink.getvalue()


def card(**configs):
    listed = [{"config_name": name, **keys} for name, keys in configs.items()]
    return f"---\n{yaml.safe_dump({'configs': listed})}---\n# A dataset\n"


def listed(repo, **keys):
    return hub.list_files(SourceSpec(hub=repo, **keys))


def paths(repo, **keys):
    return [file.name.split("/", 5)[5] for file in listed(repo, **keys)]


@pytest.fixture(scope="module")
def stand_in():
    with StandInHub() as stand_in:
        stand_in.push(
            "org/two",
            {
                "README.md": card(
                    en={
                        "data_files": [{"split": s, "path": f"en/{s}-*"} for s in ("train", "dev")]
                    },
                    fr={"data_dir": "fr"},
                ),
                **{f"en/train-{n:02}.parquet": parquet(f"en{n}") for n in range(12)},
                "en/dev-00.parquet": parquet("dev"),
                "fr/part #1.jsonl.gz": gzip.compress(jsonl("fr").encode()),
            },
            private=True,
        )
        yield stand_in


@pytest.fixture(autouse=True)
def environment(stand_in, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", stand_in.url)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    stand_in.faults.clear()


@pytest.fixture(scope="module")
def service(stand_in, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    (folder / "org/two").mkdir(parents=True)  # `datasets` would prefer this to the Hub
    (folder / "org/two/train.jsonl").write_text(jsonl("local"))
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    env |= {"HF_ENDPOINT": stand_in.url, "HF_TOKEN": TOKEN, "HF_HOME": str(folder / "home")}
    with Service(folder, env=env) as service:
        yield service


def submit(service, **source):
    spec = service.spec(sources={"h": {"weight": 1, **source}})
    return service.rest("POST", "/v1/jobs", spec, timeout=60), spec["name"]


def job_of(service, **source):
    answer, job = submit(service, **source)
    assert answer.is_success, answer.text
    wait_until(lambda: service.status(job)["state"] != "preparing", "the preparation")
    assert service.status(job)["state"] == "ready", service.status(job)
    return job


def served(service, job, steps):
    return sorted(id_ for batch in replay(service.address, job, steps) for id_ in batch)


@pytest.mark.parametrize("streaming", [True, False])
def test_every_record_of_a_paged_listing_comes_once(service, streaming):
    job = job_of(service, hub="org/two", config="en", streaming=streaming)
    assert served(service, job, 12) == sorted(id_ for n in range(12) for id_ in ids(f"en{n}"))


def test_config_and_split_choose_the_files(service):
    assert served(service, job_of(service, hub="org/two", config="fr"), 1) == ids("fr")
    job = job_of(service, hub="org/two", config="en", split="dev")
    assert served(service, job, 1) == ids("dev")


def test_each_split_can_be_a_source(service):
    job = job_of(service, hub="org/two", config="en", expand="split")
    sources = service.status(job)["sources"]
    assert {name: each["samples"] for name, each in sources.items()} == {"h/train": 96, "h/dev": 8}


def test_the_evaluation_set_can_be_another_split(service):
    job = job_of(service, hub="org/two", config="en", eval_split="dev")
    with service.loader(job, split="eval") as loader:
        assert sorted(id_ for batch in loader for id_ in batch["id"]) == ids("dev")
    answer, _ = submit(service, hub="org/two", config="en", eval_split="train")
    assert "both trained and evaluated on" in answer.text


def test_the_evaluation_set_can_be_a_local_file(service):
    job = job_of(service, hub="org/two", config="fr", eval_path=service.rows("held", 8))
    with service.loader(job, split="eval") as loader:
        assert sorted(id_ for batch in loader for id_ in batch["id"]) == [
            f"held{n}" for n in range(8)
        ]


@pytest.mark.parametrize("streaming", [True, False])
def test_a_job_keeps_its_commit_when_the_branch_moves(service, stand_in, streaming):
    repo = f"org/moving-{streaming}"
    first = stand_in.push(repo, {f"{n:02}.jsonl": jsonl(f"{repo}{n}") for n in range(20)})
    running = job_of(service, hub=repo, streaming=streaming)
    stand_in.push(repo, {"00.jsonl": jsonl("new")})
    assert served(service, job_of(service, hub=repo, streaming=streaming), 1) == ids("new")
    old = sorted(id_ for n in range(20) for id_ in ids(f"{repo}{n}"))
    assert served(service, running, 20) == old
    assert f"{repo}@{first}/" in service.rest("GET", f"/v1/jobs/{running}/export").text


def test_a_refusal_is_the_answer_to_the_submission(service, stand_in):
    stand_in.push("org/closed", {"a.jsonl": ROW}, gated=True, granted=False)
    answer, _ = submit(service, hub="org/closed")
    assert answer.is_client_error
    assert "org/closed is gated" in answer.text
    assert TOKEN not in answer.text


def test_the_token_goes_to_the_hub_and_nowhere_else(service, stand_in):
    stand_in.push("org/secret", {"a.jsonl": jsonl("secret")}, gated=True)
    job = job_of(service, hub="org/secret", streaming=True)
    assert served(service, job, 1) == ids("secret")
    for route in ("", "/export", "/changes"):
        assert TOKEN not in service.rest("GET", f"/v1/jobs/{job}{route}").text
    written = [path for path in service.folder.rglob("*") if path.is_file()]
    assert service.log in written
    assert [path for path in written if TOKEN.encode() in path.read_bytes()] == []
    assert {token for path, token in stand_in.requests if path.startswith("/blobs/")} == {None}
    assert not (service.folder / "home").exists()


@pytest.mark.parametrize(
    ("names", "split", "expected"),
    [
        (["b.csv", "a.csv", "notes.txt", ".hidden/c.csv", "README.md"], None, ["a.csv", "b.csv"]),
        (["train.jsonl", "my_test.jsonl"], "test", ["my_test.jsonl"]),
        (["x/train/a.txt", "x/valid/a.txt"], "validation", ["x/valid/a.txt"]),
        (["data/odd-00000-of-00001.arrow", "a.arrow"], "odd", ["data/odd-00000-of-00001.arrow"]),
    ],
)
def test_without_configs_the_names_of_files_tell_the_split(stand_in, names, split, expected):
    stand_in.push("org/plain", dict.fromkeys(names, ROW))
    assert paths("org/plain", split=split) == expected


def test_a_revision_is_a_branch_or_a_commit(stand_in):
    commit = stand_in.push("org/refs", {"old.jsonl": ROW}, branch="refs/convert/parquet")
    stand_in.push("org/refs", {"new.jsonl": ROW})
    assert listed("org/refs", revision=commit) == listed(
        "org/refs", revision="refs/convert/parquet"
    )
    assert paths("org/refs", revision=commit) == ["old.jsonl"]


def test_without_configs_a_top_folder_serves_as_one(stand_in):
    stand_in.push("org/converted", {"en/train/0000.parquet": "", "fr/train/0000.parquet": ""})
    assert paths("org/converted", config="fr") == ["fr/train/0000.parquet"]


@pytest.mark.parametrize("config", [None, "default"])
def test_a_folder_named_default_gives_only_its_own_files(stand_in, config):
    stand_in.push("org/several", {"default/train/0000.parquet": "", "fr/train/0000.parquet": ""})
    assert paths("org/several", config=config) == ["default/train/0000.parquet"]


@pytest.fixture
def conversion(stand_in):
    folders = "de/train", "en/partial-train", "en/test", "fr/partial-extra"
    folders += "it/train_sft-part0", "it/train_sft-part1", "it/train_gen"
    stand_in.push("org/large", {f"{folder}/0000.parquet": "" for folder in folders})


@pytest.mark.parametrize(
    ("keys", "name"),
    [
        ({}, "partial-train"),
        ({"config": "en"}, "partial-train"),
        ({"config": "en", "expand": "split"}, "partial-train"),
        ({"config": "en", "split": "test", "eval_split": "train"}, "partial-train"),
        ({"config": "fr"}, "partial-extra"),
        ({"config": "fr", "split": "extra"}, "partial-extra"),
    ],
)
def test_the_start_of_a_split_is_not_taken_for_all_of_it(conversion, tmp_path, keys, name):
    with pytest.raises(DataError, match=f"only the first 5 GB .* name the split '{name}'"):
        PathResolver(tmp_path).check(SourceSpec(hub="org/large", **keys))


@pytest.mark.parametrize(
    ("config", "split", "folders"),
    [
        ("de", None, ["de/train"]),
        ("en", "test", ["en/test"]),
        ("en", "partial-train", ["en/partial-train"]),
        ("it", "train_sft", ["it/train_sft-part0", "it/train_sft-part1"]),
    ],
)
def test_a_converted_split_goes_by_the_name_of_its_folder(conversion, config, split, folders):
    expected = [f"{folder}/0000.parquet" for folder in folders]
    assert paths("org/large", config=config, split=split) == expected


@pytest.mark.parametrize(
    "keys", [{"features": [{"name": "ids", "list": "int32"}]}, {"columns": ["ids"]}]
)
def test_a_card_that_lists_columns_can_be_packed(stand_in, service, keys):
    stand_in.push("org/typed", {"README.md": card(a=keys), "a.jsonl": '{"ids": [1, 2, 3, 4]}\n'})
    source = {"hub": "org/typed", "tokens": "ids", "weight": 1}
    job = service.job(sources={"h": source}, mode="pack", seq_len=4, batch_size=1)
    with service.loader(job) as loader:
        assert next(iter(loader))["input_ids"].tolist() == [[1, 2, 3, 4]]


def test_listing_again_takes_one_request(stand_in):
    files = listed("org/two", config="en")
    stand_in.requests.clear()
    assert listed("org/two", config="en") == files
    assert len(stand_in.requests) == 1


@pytest.mark.parametrize(
    ("token", "keys", "message"),
    [
        (TOKEN, {"hub": "org/absent"}, "has no dataset org/absent"),
        (TOKEN, {"revision": "mian"}, "no revision 'mian'. Did you mean 'main'"),
        (TOKEN, {}, "needs `config`. Choose from: en, fr"),
        (TOKEN, {"config": "de"}, "no config 'de'. Choose from: en, fr"),
        (TOKEN, {"config": "en", "split": "test"}, "no split 'test'. Choose from: train, dev"),
        ("", {}, "if it is private, start the server with HF_TOKEN"),
        ("", {"hub": "org/gated"}, "is gated. Accept its terms .* start the server with HF_TOKEN"),
        ("hf_expired", {}, "refused the server's HF_TOKEN"),
        ("hf_two\nlines", {}, "characters that no token has"),
    ],
)
def test_each_refusal_has_its_own_message(stand_in, monkeypatch, token, keys, message):
    stand_in.push("org/gated", {"a.jsonl": ROW}, gated=True)
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(DataError, match=message) as refusal:
        hub.list_files(SourceSpec(**{"hub": "org/two", **keys}))
    assert "hf_" not in str(refusal.value)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"odd.py": "raise SystemExit", "a.jsonl": ROW}, "made by a script, odd.py"),
        ({"a.pdf": "", "b.pdf": ""}, "holds pdffolder data"),
        ({"a.zip": "", "b.csv": ""}, "holds zip data"),
        ({"README.md": "# Empty"}, "has no data files"),
        ({"README.md": "---\nconfigs: [\n---\n"}, "describes its files wrongly"),
        ({"README.md": card(a={"data_files": "gone.csv"})}, "'gone.csv', which is not there"),
        ({"README.md": card(a={"field": "rows"}), "a.json": "{}"}, "`field` .* cannot follow"),
    ],
)
def test_what_cannot_be_read_faithfully_is_refused(stand_in, files, message):
    stand_in.push("org/odd", files)
    with pytest.raises(DataError, match=message):
        listed("org/odd")


def test_the_cards_way_of_parsing_must_be_repeated_in_the_source(stand_in):
    stand_in.push("org/table", {"README.md": card(a={"sep": ";"}), "a.csv": "id;n\n"})
    with pytest.raises(DataError, match=r"sets `sep` to ';'.* `delimiter`"):
        listed("org/table")
    assert paths("org/table", delimiter=";") == ["a.csv"]


@pytest.mark.parametrize("key", ["data_files", "data_dir"])
def test_a_card_cannot_point_outside_its_dataset(stand_in, tmp_path, key):
    (tmp_path / "a.jsonl").write_text(ROW)
    elsewhere = f"{stand_in.storage}/elsewhere.jsonl"
    for place in (f"{tmp_path}/*", f"file://{tmp_path}", "a/../../b", elsewhere, f"*::{elsewhere}"):
        stand_in.push("org/astray", {"README.md": card(a={key: place}), "a.jsonl": ROW})
        with pytest.raises(DataError, match="not a path inside the dataset"):
            listed("org/astray")
    assert not any("elsewhere" in path for path, _ in stand_in.requests)


def test_a_download_outlasts_refusals_and_short_bodies(stand_in, tmp_path, pauses):
    stand_in.push("org/flaky", {"a.jsonl": jsonl("flaky")})
    stand_in.faults["/tree/"] = [(503, {}), "cut"]
    [file] = listed("org/flaky")
    stand_in.faults["/blobs/"] = [(429, {"Retry-After": "7"}), (500, {}), "short", "cut"]
    assert downloaded(file, tmp_path).decode() == jsonl("flaky")
    assert (len(pauses), pauses[2]) == (6, 7)
    stand_in.faults["/blobs/"] = ["short"] * retry.ATTEMPTS
    with pytest.raises(Unreachable, match=r"a\.jsonl cannot be reached: .* other than its"):
        downloaded(file, tmp_path)


@pytest.mark.parametrize("second", ["cut", "whole", (416, {})])
def test_a_download_goes_on_where_it_stopped(stand_in, tmp_path, pauses, second):
    content = random.Random(0).randbytes(1000)
    stand_in.push("org/long", {"a.txt": content})
    [file] = listed("org/long")
    stand_in.faults["/blobs/"], stand_in.starts = ["cut", second], []
    assert downloaded(file, tmp_path) == content
    assert stand_in.starts == ([0, 500, 750] if second == "cut" else [0, 0])


def test_a_rate_limit_is_waited_out_unless_someone_waits(stand_in, tmp_path, pauses, caplog):
    stand_in.push("org/busy", {"a.jsonl": ROW})
    limited = 429, {"RateLimit": '"api";r=0;t=290', "RateLimit-Policy": '"api";q=500;w=300'}
    stand_in.faults = {piece: [limited] * 2 for piece in ("/revision/", "/tree/", "/resolve/")}
    resolver, spec = PathResolver(tmp_path), SourceSpec(hub="org/busy")
    with pytest.raises(Unreachable, match=r"rate limit .* is used up.* pause of 291 s"):
        resolver.check(spec)
    assert not pauses
    assert downloaded(resolver.files(spec)[0], tmp_path).decode() == ROW
    assert pauses == [291] * 5
    assert "HF_TOKEN is used up. Waiting 291 s" in caplog.text


def test_a_file_that_has_vanished_is_named(stand_in, tmp_path):
    commit = stand_in.push("org/squashed", {"a.jsonl": ROW})
    [file] = listed("org/squashed")
    del stand_in.repos["org/squashed"].commits[commit]
    with pytest.raises(DataError, match=f"org/squashed@{commit}/a.jsonl has vanished"):
        downloaded(file, tmp_path)


def test_a_name_from_an_export_cannot_lead_to_another_route(stand_in, tmp_path):
    [file] = listed("org/two", config="fr")
    name = f"{file.name}/../../../../../../../api/elsewhere"
    with pytest.raises(DataError, match="not a file of a Hub dataset"):
        downloaded(replace(file, name=name), tmp_path)
