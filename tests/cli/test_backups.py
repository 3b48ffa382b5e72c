"""`feedline backup` and `feedline restore`, with a real Redis and servers that come and go."""

import errno
import json
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers

from feedline import Control, FeedlineError, StaleError
from feedline_server import embedded
from tests.jobs.state.test_mirror import snapshot_of
from tests.support import wait_until
from tests.support.redis_server import RedisServer
from tests.support.servers import replay, take, write_rows
from tests.support.service import Service


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(scope="module")
def shared(tmp_path_factory, redis):
    with Service(tmp_path_factory.mktemp("backups"), "--store", redis.url) as server:
        yield server


@pytest.fixture
def service(shared, redis, monkeypatch):
    """A server with no jobs. The verbs go straight to its store, as in a container."""
    lose_everything(shared, redis)
    monkeypatch.setenv("FEEDLINE_STORE", redis.url)
    monkeypatch.setenv("FEEDLINE_CACHE", str(cache_of(shared)))
    return shared


@pytest.fixture(params=["store", "url"])
def way(request, service):
    return ("--url", service.url) if request.param == "url" else ()


def cache_of(service):
    return service.folder / ".feedline" / "cache"


def lose_everything(service, redis):
    redis.command("FLUSHALL")
    for mirror in cache_of(service).glob("jobs/*/*"):
        shutil.rmtree(mirror)


def train(service, job, steps, checkpoint=None):
    """Return the rows of some steps, and the checkpoint after them."""
    with service.loader(job) as loader:
        if checkpoint:
            loader.load_state_dict(checkpoint)
        return take(loader, steps), loader.state_dict()


def names(service):
    return [status["name"] for status in Control(service.url).jobs()]


def backups(folder):
    return sorted(folder.glob("0*"))


def test_a_new_stack_goes_on_from_a_checkpoint_with_the_same_rows(tmp_path, feedline):
    image, data, state = (tmp_path / name for name in ("image", "data", "state"))
    image.mkdir(), data.mkdir()
    words = ["<unk>", "<eos>", *(f"{name}{n}" for name in "abcd" for n in range(30))]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    (image / "words").mkdir()
    tokenizer.save(str(image / "words" / "tokenizer.json"))
    (image / "words" / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<eos>"}))
    for name in "ad":
        write_rows(image, name, 30)
    for name in ("own", "other"):
        spec = {"name": name, "batch_size": 4, "mode": "pack", "seq_len": 8, "tokenizer": "./words"}
        spec["sources"] = {"a": {"path": f"{'a' if name == 'own' else 'd'}.jsonl", "text": "id"}}
        (image / f"{name}.yaml").write_text(yaml.safe_dump(spec))
    where = "--store", state / "state.db", "--cache", state / "cache"
    server = Service(data, image / "own.yaml", *where)
    control = Control(server.url)

    def ids(job, steps, checkpoint=None):
        with server.loader(job) as loader:
            if checkpoint:
                loader.load_state_dict(checkpoint)
            rows = [next(loader)["input_ids"].tolist() for _ in range(steps)]
            return rows, loader.state_dict()

    def change(**keys):
        wait_until(lambda: names(server), "the job")
        control.wait("own")
        assert control.wait("own", control.change("own", **keys)["id"])["state"] == "scheduled"

    # The second job's file is not among those that the new stack starts with.
    server.arguments.insert(0, str(image / "other.yaml"))
    with server:
        wait_until(lambda: len(names(server)) == 2, "the jobs")
        b = {"path": write_rows(data, "b", 30), "text": "id", "weight": 30}
        change(step=1, sources={"b": b}, weights={"a": 30})
        change(step=2, append={"b": write_rows(data, "c", 30)})
        change(step=3, exclude={"b": [{"file": b["path"], "row": 7}]})
        ids("own", 2)
        feedline("backup", tmp_path / "backup", *where)
        checkpoint = ids("own", 3)[1]
        expected, other = ids("own", 20)[0], ids("other", 3)[0]
    assert {words[n][0] for step in expected for row in step for n in row} == {*"<abc"}
    shutil.rmtree(state)
    del server.arguments[0]
    with server:
        wait_until(lambda: names(server), "the new job")
        assert "Restored 'own' at step 2" in feedline("restore", tmp_path / "backup", *where)
        assert ids("own", 20, checkpoint)[0] == expected
        assert ids("other", 3)[0] == other


def test_one_command_brings_back_all_that_redis_lost(service, redis, feedline, tmp_path):
    jobs = [service.job() for _ in range(3)]
    for step, job in enumerate(jobs, 1):
        train(service, job, step)
    redis.command("FLUSHALL")
    with pytest.raises(FeedlineError) as loss, embedded(store=redis.url, cache=cache_of(service)):
        pass
    verb, folder = shlex.split(re.search(r"`feedline (restore .*?)`", str(loss.value))[1])
    for path in (folder, Path(folder).parent, cache_of(service)):
        redis.command("FLUSHALL")
        feedline(verb, path)
        assert [service.status(job)["cursor"] for job in jobs] == [1, 2, 3]


def test_the_mirrors_outrank_an_older_backup(service, redis, feedline, tmp_path):
    job = service.job()
    feedline("backup", tmp_path)
    service.reweight(job, 2, a=0, b=1)
    later, (_, checkpoint) = service.job(), train(service, job, 4)
    expected = replay(service.address, job, 4, 4)
    redis.command("FLUSHALL")
    assert repr(job) in feedline("backup", tmp_path, fails=True)
    feedline("restore", tmp_path)
    assert names(service) == sorted([job, later])
    assert train(service, job, 4, checkpoint)[0] == expected


def test_one_command_mends_a_store_that_has_gone_back(service, redis, feedline):
    jobs = [service.job(), service.job()]
    put_back = snapshot_of(redis)
    for job in jobs:
        service.reweight(job, 0, a=0, b=1)
    put_back()
    error = Control(service.url).jobs()[0]["error"]
    feedline(*shlex.split(re.findall(r"`feedline (restore .*?)`", error)[1]))
    for job in jobs:
        assert {row[0] for row in replay(service.address, job, 1)[0]} == {"b"}


def test_a_backup_never_displaces_the_newer_mirror_of_a_store_that_has_gone_back(
    service, redis, feedline, tmp_path
):
    job = service.job()
    service.reweight(job, 10, a=1, b=2)
    put_back = snapshot_of(redis)
    service.reweight(job, 20, a=1, b=3)
    feedline("backup", tmp_path)
    service.reweight(job, 30, a=1, b=4)
    put_back()
    assert "may be newer" in feedline("restore", tmp_path, "--url", service.url, fails=True)
    feedline("restore", tmp_path)
    assert [change["step"] for change in Control(service.url).changes(job)] == [10, 20, 30]


def test_only_a_job_that_nobody_has_used_is_overwritten(service, redis, feedline, way, tmp_path):
    specs = [service.spec() for _ in range(3)]
    unused, used, ahead = (service.submit(spec)["name"] for spec in specs)
    for job in (unused, used):
        service.reweight(job, 1, a=0, b=1)
    for job in (unused, used, ahead):
        train(service, job, 2)
    feedline("backup", tmp_path, *way)
    lose_everything(service, redis)
    assert "nothing was written" in feedline("backup", tmp_path, *way, fails=True)
    for spec in specs:
        service.submit(spec)
    assert "nothing was written" in feedline("backup", tmp_path, *way, fails=True)
    for job in (used, ahead):
        train(service, job, 5)

    def cursors():
        return [service.status(job)["cursor"] for job in (unused, used, ahead)]

    for _ in range(2):
        (error,) = feedline("restore", tmp_path, *way, fails=True).splitlines()
        assert f"`--job {used} --replace`" in error
        assert cursors() == [2, 5, 5]
    feedline("restore", tmp_path, "--job", used, "--name", "copy", *way)
    assert service.status("copy")["cursor"] == 2
    feedline("restore", tmp_path, "--job", used, "--replace", *way)
    assert cursors() == [2, 2, 5]
    assert feedline("restore", tmp_path, *way).count("Kept") == 3


def test_a_checkpoint_after_a_change_that_the_backup_lacks_needs_it_again(
    service, redis, feedline, tmp_path
):
    job = service.job()
    feedline("backup", tmp_path)
    service.reweight(job, 3, a=1, b=3)
    checkpoint, expected = train(service, job, 5)[1], replay(service.address, job, 4, 5)
    lose_everything(service, redis)
    feedline("restore", tmp_path)
    with pytest.raises(StaleError, match="changes below step 5 differ"):
        train(service, job, 1, checkpoint)
    service.reweight(job, 3, a=1, b=3)
    assert train(service, job, 4, checkpoint)[0] == expected


def test_a_deleted_job_comes_back_only_from_the_earlier_backup(service, redis, feedline, tmp_path):
    kept, deleted = service.job(), service.job()
    for _ in range(2):
        feedline("backup", tmp_path)
        train(service, kept, 1)
    (earlier,) = backups(tmp_path)
    Control(service.url).delete(deleted)
    assert f"{earlier} stays" in feedline("backup", tmp_path)
    assert "stays" not in feedline("backup", tmp_path)
    assert len(backups(tmp_path)) == 2
    lose_everything(service, redis)
    assert str(earlier) in feedline("restore", tmp_path)
    assert names(service) == [kept]
    feedline("restore", earlier, "--job", deleted)
    assert names(service) == sorted([kept, deleted])


def test_a_backup_that_is_cut_short_leaves_the_last(service, feedline, tmp_path, monkeypatch):
    jobs = service.job(), service.job()
    feedline("backup", tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.json")}
    train(service, jobs[0], 1)
    for writes in range(5):

        def fsync(_, left=[*range(writes)]):  # noqa: B006
            if not left:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            left.pop()

        monkeypatch.setattr("os.fsync", fsync)
        assert "No space left" in feedline("backup", tmp_path, fails=True)
        assert {path: path.read_bytes() for path in tmp_path.rglob("*.json")} == before


def test_an_unreadable_job_is_named_and_the_others_are_done(
    service, redis, feedline, way, tmp_path
):
    bad, good = service.job(), service.job()
    train(service, bad, 1)
    feedline("backup", tmp_path, *way)
    train(service, good, 3)
    redis.command("RPUSH", f"feedline:{{{bad}}}:journal", "{")
    (error,) = feedline("backup", tmp_path, *way, fails=True).splitlines()
    assert repr(bad) in error
    lose_everything(service, redis)
    (file,) = tmp_path.glob(f"*/jobs/{bad}.json")
    whole = file.read_text()
    file.write_text(whole.replace('"cursor": 1', '"cursor": 2'))
    (error,) = feedline("restore", tmp_path, *way, fails=True).splitlines()
    assert repr(bad) in error
    assert (names(service), service.status(good)["cursor"]) == ([good], 3)
    file.write_text(whole)
    report = json.loads(feedline("restore", tmp_path, "--json", *way))["jobs"]
    assert [(report[job]["action"], report[job]["cursor"]) for job in (bad, good)] == [
        ("restored", 1),
        ("kept", 3),
    ]


def test_mistakes_are_named(service, feedline, tmp_path):
    service.job(), service.job()
    assert "holds none" in feedline("restore", tmp_path, fails=True)
    assert "no store at" in feedline("backup", tmp_path, "--store", tmp_path / "no.db", fails=True)
    feedline("backup", tmp_path)
    (backup,) = backups(tmp_path)
    assert "is one backup" in feedline("backup", backup, fails=True)
    assert "there is no 'x'" in feedline("restore", tmp_path, "--job", "x", fails=True)
    assert "Choose it with --job" in feedline("restore", tmp_path, "--name", "x", fails=True)
    (backup / "backup.json").write_text('{"format": 2}')
    assert "Upgrade" in feedline("restore", tmp_path, fails=True)
    feedline("backup", tmp_path)
    assert backup.exists()
