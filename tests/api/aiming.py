"""Schemathesis hooks that aim most requests at a ready job. Left alone, they would all get 404."""

import copy
import itertools
import random

import httpx
import schemathesis

SOURCES = "web", "math"
_REQUESTS_PER_JOB = 20
_ODD_VALUES = None, True, -1, 0, 1, 2**63, 10**400, 0.5, 1e308, "", "x", "\ud800", [], [0], {}
_random, _turns = random.Random(0), itertools.count()
_client = httpx.Client(verify=False, timeout=60)


@schemathesis.hook
def before_call(context, case, kwargs):
    jobs, turn = f"{case.operation.base_url.rstrip('/')}/v1/jobs", next(_turns)
    job, place = f"aim{turn // _REQUESTS_PER_JOB}", case.path_parameters or {}
    if turn % _REQUESTS_PER_JOB == 0:
        _renew(jobs, job, f"aim{turn // _REQUESTS_PER_JOB - 1}")
    if isinstance(case.body, dict) and _random.random() < 0.7:
        _complete(case.path, case.body)
    # The fuzzer learns names from answers, and must not get at the job that all are forked from.
    if "job" not in place or (_random.random() < 0.1 and place["job"] != "base"):
        return
    if (case.method.upper(), case.path) == ("DELETE", "/v1/jobs/{job}"):
        job = "restored"
    elif case.path.endswith("/restore"):
        job = "restored"
        if _random.random() < 0.8:
            case.body, case.query = _damaged(_get(f"{jobs}/base/export")), {"replace": "true"}
    place["job"] = job
    for key, real in ("name", SOURCES), ("id", (1, 2)):
        if key in place and _random.random() < 0.7:
            place[key] = _random.choice(real)
    weights = case.body.get("weights") if isinstance(case.body, dict) else None
    if isinstance(weights, dict) and _random.random() < 0.8:
        case.body["weights"] = dict(zip(SOURCES, [*weights.values(), 1, 1], strict=False))


@schemathesis.hook
def after_call(context, case, response):
    """Look at what a request made. A 5xx here leaves a traceback in the server's log."""
    job = (case.path_parameters or {}).get("job")
    if job and case.method.upper() != "GET" and response.status_code in (200, 201):
        url = case.operation.base_url.rstrip("/")
        step = _get(f"{url}/v1/jobs/{job}").get("horizon", 0)
        for path in ("changes", "changes/1", f"steps/{step}"):
            _get(f"{url}/v1/jobs/{job}/{path}")
        _client.get(f"{url}/metrics", headers={"Connection": "close"})


def _complete(path, body):
    """Give a body what no schema can ask for, so that it gets past the first checks."""
    sources = body.get("sources") if isinstance(body.get("sources"), dict) else {}
    for source in [body] if "/sources/" in path else sources.values():
        if isinstance(source, dict) and not source.get("path"):
            source["hub"] = "nobody/nothing"
    if path == "/v1/jobs":
        body["sources"] = dict(zip(SOURCES, sources.values(), strict=False))
        body |= {"name": "made", "batch_size": body.get("batch_size") or 4}
    elif path.endswith("/fork"):
        body["name"] = "made"


def _get(url):
    answer = _client.get(url, headers={"Connection": "close"})
    return answer.json() if answer.is_success else {}


def _renew(jobs, job, last):
    """Requests soon end a job or empty it, so each gets only a few."""
    for old in (last, "made"):
        _client.delete(f"{jobs}/{old}")
    _client.post(f"{jobs}/base/fork", json={"name": job, "step": 3}).raise_for_status()
    change = {"weights": {"web": 1, "math": 2}, "step": 50}
    _client.post(f"{jobs}/{job}/changes", json=change).raise_for_status()


def _damaged(export):
    """A real export with one value replaced: a generated one is refused at its first line."""
    holder, key = _random.choice(list(_places(export)))
    holder[key] = copy.copy(_random.choice(_ODD_VALUES))
    return export


def _places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])
