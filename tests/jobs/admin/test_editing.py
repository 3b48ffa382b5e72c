"""What an operator's form rests on: present values, conflicts, dry runs and undoing."""

import json
import shutil

import pytest

from feedline import Control, InvalidError
from tests.support.servers import take
from tests.support.service import GATE, Service, drawn


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("editing")
    (folder / "gate.py").write_text(GATE)
    with Service(folder, "--allow-import", "gate") as server:
        yield server


class Editor:
    def __init__(self, service, job):
        self.service, self.job = service, job

    def ask(self, method, route, body=None, status=200, **query):
        answer = self.service.rest(method, f"/v1/jobs/{self.job}/{route}", body, params=query)
        assert answer.status_code == status, answer.text
        return answer.json()["detail"] if answer.is_error else answer.json()

    def send(self, body, status=200, **query):
        answer = self.ask("POST", "changes", body, status, partial=True, **query)
        is_queued = status == 200 and answer["state"] == "preparing"
        return Control(self.service.url).wait(self.job, answer["id"]) if is_queued else answer

    def dry_run(self, body):
        return Control(self.service.url).dry_run(self.job, partial=True, **body)

    def weights(self, **query):
        return {n: s["weight"] for n, s in self.ask("GET", "mixture", **query)["sources"].items()}

    def basis(self):
        return self.ask("GET", "mixture")["basis"]

    def train(self, steps):
        with self.service.loader(self.job) as loader:
            return take(loader, steps)

    def undo(self, change):
        found = self.ask("GET", f"changes/{change['id']}/undo")
        assert self.send(found["change"], basis=found["basis"])["state"] == "scheduled"
        return found["warnings"]


@pytest.fixture
def job(service):
    return Editor(service, service.job())


@pytest.fixture
def expanded(service):
    paths = [service.rows(name, count) for name, count in (("x", 30), ("y", 30))]
    sources = {"web": {"path": paths, "expand": "file", "weight": 2}}
    return Editor(service, service.job(sources=service.spec()["sources"] | sources))


def test_the_mixture_is_shown_where_a_change_would_land(job):
    job.send({"weights": {"a": 3}})
    job.send({"weights": {"b": 0}, "batch_size": 4, "step": 50})
    now, later = job.ask("GET", "mixture"), job.ask("GET", "mixture", step=50)
    assert now["sources"]["a"] == {"weight": 3, "share": 0.75, "family": None, "portion": 1}
    assert (now["step"], now["batch_size"], later["batch_size"]) == (0, 8, 4)
    assert job.weights(step=10**18) == {"a": 3, "b": 0}


def test_a_sources_keys_can_be_sent_back_from_a_job_files_folder(tmp_path):
    folder = tmp_path / "run [1]"
    folder.mkdir()
    (folder / "a.jsonl").write_text("".join(f'{{"id": "a{n}"}}\n' for n in range(9)))
    (folder / "banned.txt").write_text("a3\n")
    source = {"path": "*.jsonl", "where": {"id": {"not_in_file": "banned.txt"}}, "weight": 2}
    spec = {"name": "own", "batch_size": 4, "sources": {"a": source}}
    (folder / "job.yaml").write_text(json.dumps(spec))
    with Service(tmp_path, folder / "job.yaml") as service:
        job = Editor(service, "own")
        first = job.train(1)
        keys = job.ask("GET", "source", name="a")["spec"]
        assert job.send({"sources": {"a": keys}})["state"] == "scheduled"
        assert sorted(drawn(first + job.train(1), "a")) == [f"a{n}" for n in range(9) if n != 3]
        assert job.weights() == {"a": 2}
        assert "Did you mean" not in job.ask("GET", "source", status=404, name="..")


def test_only_a_change_to_the_same_thing_conflicts(job):
    basis = job.basis()
    job.send({"weights": {"a": 0}, "batch_size": 4})
    job.send({"weights": {"b": 5}}, basis=basis)
    assert job.weights() == {"a": 0, "b": 5}
    for route in ("dry-run", "changes"):
        said = job.ask("POST", route, {"weights": {"a": 2}}, 409, basis=basis, partial=True)
        assert "Change 1 sets the weight of 'a' at step 0" in said
    assert "`batch_size`" in job.send({"batch_size": 16}, 409, basis=basis)
    assert job.weights() == {"a": 0, "b": 5}
    assert "basis: expected" in job.send({"batch_size": 16}, 422, basis="x")


def test_a_change_that_is_reached_or_cancelled_meanwhile_conflicts(job):
    job.send({"weights": {"a": 3}, "step": 2})
    basis = job.basis()
    job.train(3)
    assert "Change 1 sets" in job.send({"weights": {"a": 2}}, 409, basis=basis)
    pending, basis = job.send({"weights": {"a": 4}}), job.basis()
    job.ask("DELETE", f"changes/{pending['id']}")
    assert "was cancelled" in job.send({"weights": {"a": 5}}, 409, basis=basis)


def test_an_expanded_source_conflicts_with_its_parts(expanded):
    assert expanded.ask("GET", "mixture")["sources"]["web/x"]["family"] == "web"
    assert "a part of 'web'" in expanded.ask("GET", "source", status=422, name="web/x")
    basis = expanded.basis()
    expanded.send({"weights": {"web/x": 0}})
    assert "'web/x'" in expanded.send({"weights": {"web": 1}}, 409, basis=basis)
    expanded.send({"weights": {"web/y": 7}}, basis=basis)


def test_a_repeat_does_not_conflict_with_itself(service, job):
    route, key = f"/v1/jobs/{job.job}/mixture?basis={job.basis()}", {"Idempotency-Key": "k"}
    answers = [service.rest("PATCH", route, {"weights": {"a": 2}}, headers=key) for _ in range(2)]
    assert [answer.json()["id"] for answer in answers] == [1, 1]


def test_a_dry_run_gives_the_real_answer_and_stores_nothing(service, job):
    job.train(2)
    swap = {"sources": {"a": {"path": [service.rows("a", 40), service.rows("c", 5)]}}}
    for body in ({"weights": {"a": 3}, "ramp_steps": 9}, {"weights": {"b": 2}}, swap):
        before = job.ask("GET", "export")
        tried = job.dry_run(body)
        assert job.ask("GET", "export") == before
        real = job.send(body)
        assert tried | {"time": real["time"], "dry_run": False} == real
    assert "a swap starts it over" in tried["warnings"][0]
    assert "no source 'c'" in job.ask("POST", "dry-run", {"weights": {"c": 1}}, 422)


def test_a_dry_run_tells_of_later_changes_and_of_bad_data(service, job):
    job.send({"weights": {"a": 3}, "step": 90})
    tried = job.dry_run({"weights": {"a": 0}})
    assert tried["warnings"] == ["Change 1 sets the weight of 'a' too, at step 90."]
    assert job.weights() == {"a": 1, "b": 1}
    body = {"sources": {"a": {"path": service.records([{"other": 1}])}}}
    with pytest.raises(InvalidError, match="'other'"):
        job.dry_run(body)
    assert len(job.ask("GET", "changes")) == 1


@pytest.mark.parametrize("how", ["tried", "cancelled"])
def test_a_swap_that_is_not_made_leaves_a_source_with_its_own_files(service, how):
    own, copy = (service.folder / f"{how}-{name}" for name in ("own", "copy"))
    own.mkdir()
    for number in range(40):
        (own / f"{number}.jsonl").write_text(json.dumps({"id": f"a{how}{number}"}))
    shutil.copytree(own, copy)
    job = Editor(service, service.job(sources={"a": {"path": str(own), "streaming": True}}))
    swap = {"sources": {"a": {"path": str(copy), "streaming": True}}, "step": 90}
    if how == "tried":
        job.dry_run(swap)
    else:
        job.ask("DELETE", f"changes/{job.send(swap)['id']}")
    shutil.rmtree(copy)
    assert len(set(drawn(job.train(5), "a"))) == 40


def test_working_out_an_undo_leaves_a_source_with_its_own_files(service, job):
    places = [shutil.copy(service.rows("a", 40), service.folder / f"{n}.jsonl") for n in "uv"]
    changes = [job.send({"sources": {"a": {"path": str(place)}}}) for place in places]
    job.ask("GET", f"changes/{changes[1]['id']}/undo")
    assert "v.jsonl" in str(job.ask("GET", "steps/0"))


def test_a_long_dry_run_goes_on_between_requests(service, job):
    body = {"sources": {"c": {"path": service.rows("c", 7), "weight": 1, "transform": "gate:wait"}}}
    (service.folder / "shut").touch()
    assert job.ask("POST", "dry-run", body)["state"] == "preparing"
    (service.folder / "shut").unlink()
    assert job.dry_run(body)["shares"].keys() == {"a", "b", "c"}


def test_an_undo_sets_back_only_what_its_change_set(job):
    first = job.send({"weights": {"a": 0}, "batch_size": 4})
    job.send({"weights": {"b": 5}})
    job.train(1)
    assert job.undo(first) == []
    assert (job.weights(), job.ask("GET", "mixture")["batch_size"]) == ({"a": 1, "b": 5}, 8)
    assert "Change 3 has since set" in job.undo(first)[0]


@pytest.mark.parametrize("stop", [None, {"weights": {"a": 7}}])
def test_an_undone_ramp_sets_back_every_weight_that_it_has_moved(job, stop):
    ramp = job.send({"weights": {"a": 9}, "ramp_steps": 100})
    job.train(3)
    if stop:
        job.send(stop)
    job.undo(ramp)
    assert job.weights() == {"a": 1, "b": 1}


def test_an_undo_warns_of_a_later_ramp_that_has_moved_the_other_weights(job):
    first = job.send({"weights": {"a": 2}})
    job.send({"weights": {"b": 90}, "ramp_steps": 100})
    job.train(3)
    assert "ramp of change 2" in job.undo(first)[0]


def test_an_undone_swap_or_removal_goes_on_where_the_source_was(service, job):
    seen = job.train(2)
    new = {"path": service.rows("c", 9), "weight": 4}
    for sources in ({"a": new}, {"a": None}, {"c": new}):
        change = job.send({"sources": sources})
        seen += job.train(1)
        job.undo(change)
        assert job.weights() == {"a": 1, "b": 1}
    seen += job.train(10)
    assert len(set(drawn(seen, "a")[:40])) == 40


@pytest.mark.parametrize("removes", [False, True])
def test_an_undo_warns_if_its_source_would_start_over(service, removes):
    folder = service.folder / f"growing-{removes}"
    folder.mkdir()
    shutil.copy(service.rows("a", 40), folder)
    sources = service.spec()["sources"] | {"a": {"path": str(folder), "weight": 1}}
    job = Editor(service, service.job(sources=sources, steps=99))
    job.train(2)
    change = job.send({"sources": {"a": None if removes else {"path": service.rows("c", 9)}}})
    body = job.ask("GET", f"changes/{change['id']}/undo")["change"]
    assert job.dry_run(body)["warnings"] == []
    shutil.copy(service.rows("d", 3), folder)
    assert "records that have been trained on come again" in str(job.dry_run(body)["warnings"])


def test_an_undone_removal_brings_back_each_parts_weight(expanded):
    expanded.send({"weights": {"web/x": 0}})
    before = expanded.weights()
    expanded.undo(expanded.send({"sources": {"web": None}}))
    assert expanded.weights() == before


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ({"weights": {"a": 2}, "step": 9}, "Cancel it instead"),
        ({"skip_steps": 1}, "Skipped data"),
        ({"steps": 90}, "can only be moved"),
        ({"exclude": {"a": [{"file": "a.jsonl", "row": 1}]}}, "stay out"),
    ],
)
def test_what_cannot_be_undone_says_why(job, body, reason):
    assert reason in job.ask("GET", f"changes/{job.send(body)['id']}/undo", status=409)
