"""What an operator sees over REST."""

import pytest

from feedline import ConflictError
from tests.support.servers import take


def test_health_and_the_schema_answer(service):
    for path in ("/healthz", "/readyz", "/openapi.json"):
        assert service.rest("GET", path).status_code == 200


def test_a_job_is_created_listed_and_deleted(service):
    spec = service.spec()
    job = service.submit(spec)["name"]
    assert service.rest("POST", "/v1/jobs", spec).json()["state"] == "ready"
    taken = service.rest("POST", "/v1/jobs", spec | {"seed": 1})
    assert (taken.status_code, "'seed'" in taken.json()["detail"]) == (409, True)
    assert job in [status["name"] for status in service.rest("GET", "/v1/jobs").json()]
    assert service.rest("DELETE", f"/v1/jobs/{job}").status_code == 204
    for method in ("GET", "DELETE"):
        assert service.rest(method, f"/v1/jobs/{job}").status_code == 404


def test_status_is_as_of_the_cursor(service):
    job = service.job()
    with service.loader(job) as loader:
        take(loader, 12)
    status = service.status(job)
    assert [status[key] for key in ("cursor", "horizon", "steps_per_epoch")] == [12, 12, 8]
    expected = {"weight": 1, "share": 0.5, "samples": 24, "drawn": 48, "epochs": 2, "skipped": {}}
    assert {key: status["sources"]["b"][key] for key in expected} == expected


def test_the_log_is_ordered_by_step_and_patch_keeps_other_weights(service):
    job = service.job()
    service.reweight(job, step=50, a=1, b=0)
    answer = service.rest("PATCH", f"/v1/jobs/{job}/mixture", {"weights": {"a": 3}}).json()
    assert (answer["state"], answer["step"]) == ("scheduled", 0)
    assert answer["shares"] == {"a": 0.75, "b": 0.25}
    assert [later["step"] for later in answer["later"]] == [50]
    assert [c["step"] for c in service.rest("GET", f"/v1/jobs/{job}/changes").json()] == [0, 50]
    assert service.rest("GET", f"/v1/jobs/{job}/changes/{answer['id']}").json() == answer


def test_a_repeat_under_an_idempotency_key_makes_one_change(service):
    path, key = f"/v1/jobs/{service.job()}/changes", {"Idempotency-Key": "k"}
    for weight, code in (2, 200), (2, 200), (3, 409):
        body = {"weights": {"a": 1, "b": weight}}
        assert service.rest("POST", path, body, headers=key).status_code == code
    patch = path.replace("changes", "mixture"), {"weights": {"a": 1, "b": 2}}
    assert service.rest("PATCH", *patch, headers=key).status_code == 409
    assert len(service.rest("GET", path).json()) == 1


def test_a_step_below_the_horizon_is_refused_with_the_earliest(service):
    job = service.job()
    with service.loader(job) as loader:
        take(loader, 5)
    answer = service.rest("PATCH", f"/v1/jobs/{job}/mixture", {"weights": {"a": 2}, "step": 4})
    assert (answer.status_code, answer.json()["earliest_step"]) == (409, 5)


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ('{"weights": {"a": 0, "b": 0}}', "zero"),
        ('{"weights": {"a": 1, "b": -1}}', "weights.b"),
        ('{"weights": {"a": 1, "b": NaN}}', "weights.b"),
        ('{"weights": {"a": 1, "b": Infinity}}', "weights.b"),
        ('{"weights": {"a": 1, "b": "much"}}', "weights.b"),
        ('{"weights": {"a": 1, "b": 1, "c": 1}}', "'c'"),
        ('{"weights": {"a": 1}}', "'b'"),
        ('{"wieghts": {"a": 1}}', "weights"),
        ('{"weights": ', "not valid JSON"),
        ("[]", "JSON object"),
    ],
)
def test_wrong_weights_are_named_and_change_nothing(service, body, named):
    job, headers = service.job(), {"Content-Type": "application/json"}
    answer = service.rest("PUT", f"/v1/jobs/{job}/mixture", content=body, headers=headers)
    assert answer.status_code == 422
    assert named in answer.json()["detail"]
    assert service.rest("GET", f"/v1/jobs/{job}/changes").json() == []


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"sead": 1}, "seed"),
        ({"mode": "pack"}, "seq_len"),
        ({"sources": {}}, "sources"),
        ({"sources": {"a": {"path": "missing.jsonl"}}}, "missing.jsonl"),
    ],
)
def test_a_wrong_job_is_named_and_not_made(service, keys, named):
    spec = service.spec(**keys)
    answer = service.rest("POST", "/v1/jobs", spec)
    assert answer.status_code == 422
    assert named in answer.json()["detail"]
    assert service.rest("GET", f"/v1/jobs/{spec['name']}").status_code == 404


def test_a_path_outside_the_data_roots_is_forbidden(service, tmp_path):
    (tmp_path / "other.jsonl").write_text('{"id": "x"}\n')
    spec = service.spec(sources={"a": {"path": str(tmp_path / "other.jsonl")}})
    assert service.rest("POST", "/v1/jobs", spec).status_code == 403


def test_a_broken_record_fails_the_job_until_it_is_mended(service):
    path = service.folder / "broken.jsonl"
    path.write_text('{"id": "x"}\n{"id": "y"}\n{"id": \n')
    spec = service.spec(sources={"a": {"path": path.name}})
    status = service.submit(spec)
    assert status["state"] == "failed"
    assert "broken.jsonl, line 3" in status["error"]
    with pytest.raises(ConflictError, match="line 3"), service.loader(spec["name"]) as loader:
        next(loader)
    path.write_text('{"id": "x"}\n')
    assert service.submit(spec)["state"] == "ready"
