"""Appends, exclusions and new shapes, from the request to the batches."""

import shutil
from functools import partial

from typer.testing import CliRunner

from feedline import Control
from feedline_server.cli import app
from tests.jobs.changes.test_schedule import change, log
from tests.support.servers import replay


def served(service, job, steps):
    return sorted(row for batch in replay(service.address, job, steps) for row in batch)


def ids(name, count):
    return [f"{name}{n}" for n in range(count)]


def refusal(service, job, **body):
    answer = service.rest("POST", f"/v1/jobs/{job}/changes", body)
    assert answer.is_client_error, answer.text
    return answer.json()["detail"]


def command(service, *words, typed=None):
    result = CliRunner().invoke(app, [*words, "--url", service.url], typed)
    assert result.exit_code == 0, result.exception
    return result.output


def test_an_epoch_has_each_record_once_across_an_append_and_a_new_batch_size(service):
    job, paths = service.job({"a": 40}), [service.rows("a", 40), service.rows("c", 24)]
    made = change(service, job, step=2, append={"a": paths}, batch_size=16)
    assert made["appended"] == {"a": 1}
    assert served(service, job, 5) == sorted(ids("a", 40) + ids("c", 24))
    again = change(service, job, step=3, append={"a": paths})
    assert "nothing is added" in again["warnings"][0]
    status = service.rest("POST", f"/v1/jobs/{job}/rewind", {"step": 5}).json()
    source = status["sources"]["a"]
    assert (status["batch_size"], source["samples"], source["epochs"]) == (16, 64, 1)


def test_excluded_records_are_counted_and_never_served(service):
    job = service.job({"a": 40})
    change(service, job, exclude={"a": [{"file": "a.jsonl", "row": n} for n in range(8)]})
    assert served(service, job, 4) == sorted(ids("a", 40)[8:])
    assert log(service, job)[0]["exclude"] == {"a": 8}
    source = service.status(job)["sources"]["a"]
    assert (source["samples"], source["skipped"]) == (32, {"excluded": 8})
    for file, rows, reason in (
        ("b.jsonl", [0], "no file 'b.jsonl'"),
        ("a.jsonl", [40], "row 40 of"),
        ("a.jsonl", range(40), "with nothing"),
    ):
        places = [{"file": file, "row": row} for row in rows]
        assert reason in refusal(service, job, exclude={"a": places})
    for wrong in ([], {}, [{"file": "a.jsonl", "row": True}], {"a.jsonl": []}, {"a.jsonl": [-1]}):
        assert "exclude.a" in refusal(service, job, exclude={"a": wrong})
    assert "no `seq_len`" in refusal(service, job, seq_len=8)


def test_exclusions_that_come_with_new_data_are_stored_once(service):
    job = service.job({"a": 20})
    places = [{"file": f"{name}.jsonl", "row": n} for name in "ac" for n in range(10, 16)]
    change(service, job, append={"a": service.rows("c", 24)}, exclude={"a": places})
    export = service.rest("GET", f"/v1/jobs/{job}/export").json()
    assert str(export).count(str(list(range(10, 16)))) == 2
    service.rest("POST", f"/v1/jobs/{job}/restore?replace=true", export).raise_for_status()
    fork = {"name": f"{job}-fork", "step": 1}
    service.rest("POST", f"/v1/jobs/{job}/fork", fork).raise_for_status()
    left = sorted(row for row in ids("a", 20) + ids("c", 24) if not 10 <= int(row[1:]) < 16)
    assert served(service, job, 4) == served(service, fork["name"], 4) == left


def test_a_schedule_appends_a_part_to_an_expanded_source(service):
    source = {"path": service.rows("p", 16), "expand": "file"}
    schedule = [{"step": 0, "append": {"w": service.rows("q", 16)}}]
    job = service.job(sources={"w": source}, schedule=schedule)
    shares = {name: each["share"] for name, each in service.status(job)["sources"].items()}
    assert shares == {"w/p": 0.5, "w/q": 0.5}


def test_a_renamed_part_keeps_its_place(service):
    first = service.rows("p", 16)
    job = service.job(sources={"w": {"path": first, "expand": "file"}})
    both = {"path": [first, service.rows("q", 24)], "expand": "file"}
    change(service, job, step=1, sources={"w": both}, weights={"w/16/p": 1, "w/24/q": 0})
    assert served(service, job, 2) == sorted(ids("p", 16))


def test_a_part_keeps_its_place_through_several_renames(service):
    top = service.folder / "renames"
    first, deep = top / "x/y/p.jsonl", top / "x/y"
    deep.mkdir(parents=True)
    paths = [shutil.copy(service.rows("p", 32), first)]
    job = service.job(sources={"w": {"path": str(first), "expand": "file"}})
    for step, (folder, name) in enumerate([(deep.parent, "y/p"), (top, "x/y/p")], 1):
        paths.append(shutil.copy(service.rows(f"q{step}", 8), folder))
        source = {"path": [*map(str, paths)], "expand": "file"}
        others = ["w/q1"] if step == 1 else ["w/x/q1", "w/q2"]
        weights = {f"w/{name}": 1} | dict.fromkeys(others, 0)
        change(service, job, step=step, sources={"w": source}, weights=weights)
    change(service, job, step=3, sources={"w": {"path": str(first), "expand": "file"}})
    assert [each["state"] for each in log(service, job)] == ["scheduled"] * 3
    assert served(service, job, 4) == sorted(ids("p", 32))


def test_an_append_passes_over_a_copy_and_leaves_the_evaluation_set(service):
    def held_out():
        with service.loader(job, split="eval") as loader:
            return [row for batch in loader for row in batch["id"]]

    job = service.job({"a": 40}, eval_fraction=0.25, batch_size=1)
    before = held_out()
    copy = str(shutil.copy(service.rows("a", 40), service.folder / "copy.jsonl"))
    assert change(service, job, append={"a": [copy, service.rows("c", 24)]})["appended"] == {"a": 1}
    source = service.status(job)["sources"]["a"]
    assert source["samples"] + source["skipped"]["held_out"] + len(before) == 64
    epoch = served(service, job, source["samples"])
    assert len({*epoch, *before}) == len(epoch) + len(before)
    assert held_out() == before


def test_an_append_grows_and_adds_the_parts_of_a_column(service):
    def records(name, languages):
        return service.records({"id": f"{name}{n}", "lang": x} for n, x in enumerate(languages))

    source = {"path": records("p", "ddddeeee"), "expand": {"column": "lang"}}
    job = service.job(sources={"w": source})
    made = change(service, job, append={"w": records("q", "eeeeffff")})
    assert "'w/f'" in made["warnings"][0]
    sizes = {name: each["samples"] for name, each in service.status(job)["sources"].items()}
    assert sizes == {"w/d": 4, "w/e": 8, "w/f": 4}
    change(service, job, weights={"w": 1})
    assert served(service, job, 2) == sorted(ids("p", 8) + ids("q", 8))


def test_a_swap_leaves_a_ramp_running_and_new_weights_end_it(service):
    job = service.job()
    change(service, job, step=0, weights={"a": 9, "b": 1}, ramp_steps=100)
    change(service, job, step=10, sources={"b": {"path": service.rows("c", 24)}})
    assert log(service, job)[0]["ramp_stopped_at"] is None
    ending = change(service, job, step=50, weights={"a": 1, "b": 1})
    assert "ends the ramp" in ending["warnings"][0]
    assert log(service, job)[0]["ramp_stopped_at"] == 50
    journal = service.rest("GET", f"/v1/jobs/{job}/export").json()["journal"]
    assert [e["event"] for e in journal if e.get("state") == "scheduled"] == [
        *("change", "change.2", "change")
    ]


def test_unimax_evens_the_shares_within_the_cap(service):
    sources = {name: {"path": service.rows(name, n)} for name, n in (("a", 8), ("b", 100))}
    job = service.job(sources=sources, unimax=2, steps=10)
    assert service.status(job)["sources"]["a"]["share"] == 0.2
    failed = service.submit(service.spec(sources=sources, unimax=1, steps=100))
    assert "takes 800 rows" in failed["error"]


def test_the_verbs_and_a_fork_that_keeps_later_changes(service):
    run = partial(command, service)
    job = service.job({"a": 40}, shuffle=False)
    run("append", job, "a", service.rows("c", 24), "--step", "1")
    run("exclude", job, "a", "a.jsonl:0")
    run("change", job, "batch_size=4", "--step", "9")
    assert "step 0, row 0" in run("find", job, "a", service.rows("a", 40), "1")
    assert "--offset 2" in run("inspect", job, "0", "--full", "--offset", "1", "--limit", "1")
    assert "3 (step 9)" in " ".join(run("fork", job, f"{job}-plain", "--step", "5").split())
    run("fork", job, f"{job}-kept", "--step", "5", "--keep-later")
    assert [each["batch_size"] for each in log(service, f"{job}-kept")] == [None, None, 4]


def test_exclusions_are_read_from_a_file_or_from_stdin(service, tmp_path):
    job, listed = service.job({"a": 12}), tmp_path / "banned.txt"
    listed.write_text("\ufeffa.jsonl:0\r\n\r\na.jsonl:1\r\n", "utf-8")
    command(service, "exclude", job, "a", "a.jsonl:2", "--from", str(listed))
    command(service, "exclude", job, "a", "--from", "-", typed="a.jsonl:3\n")
    assert served(service, job, 1) == sorted(ids("a", 12)[4:])


def test_data_that_returns_with_what_was_appended_warns(service):
    job, path = service.job({"a": 40, "b": 40}), service.rows("a", 40)
    change(service, job, step=0, append={"a": service.rows("c", 24)})
    change(service, job, step=2, sources={"a": None})
    made = change(service, job, step=3, sources={"a": {"path": path, "weight": 1}})
    assert any("together with the files that were appended" in line for line in made["warnings"])


def test_a_swap_before_an_append_warns_that_its_keys_do_not_apply_there(service):
    job = service.job({"a": 40})
    change(service, job, step=4, append={"a": service.rows("c", 24)})
    made = change(service, job, step=2, sources={"a": {"path": service.rows("b", 40)}})
    assert any("keys from before the swap" in line for line in made["warnings"])


def test_find_has_no_place_for_an_excluded_record_whose_row_is_still_served(service):
    source = {"path": service.rows("a", 40), "text": "id"}
    spec = {"mode": "pack", "seq_len": 16, "tokenizer": "bytes", "batch_size": 2}
    control = Control(service.url)
    control.submit({"name": "find-excluded", "sources": {"a": source}, **spec})
    control.wait("find-excluded")
    assert control.find("find-excluded", "a", "a.jsonl", 7)["next"]
    control.exclude("find-excluded", "a", [{"file": "a.jsonl", "row": 7}])
    assert control.find("find-excluded", "a", "a.jsonl", 7)["next"] is None


def test_a_job_of_one_epoch_stays_one_pass_across_exclusions_and_appends(service):
    job = service.job({"a": 40}, epochs=1, batch_size=4)
    seen = served(service, job, 3)
    gone = [*seen[:8], *sorted(set(ids("a", 40)) - set(seen))[:4]]
    places = [{"file": "a.jsonl", "row": int(row[1:])} for row in gone]
    assert not change(service, job, step=3, exclude={"a": places})["warnings"]
    assert served(service, job, 99) == sorted(set(ids("a", 40)) - set(gone[8:]))
    change(service, job, step=5, append={"a": service.rows("c", 24)}, batch_size=8)
    assert served(service, job, 99) == sorted({*ids("a", 40), *ids("c", 24)} - set(gone[8:]))


def test_cancelling_an_append_tells_of_a_later_one_that_passed_over_its_files(service):
    job, paths = service.job({"a": 40}), [service.rows("b", 24), service.rows("c", 24)]
    first = change(service, job, step=2, append={"a": paths[0]})
    change(service, job, step=4, append={"a": paths})
    (warning,) = Control(service.url).cancel(job, first["id"])["warnings"]
    assert "Change 2 passed over any file that change 1 had appended" in warning
