"""`check` finds a slip in the schedule of a job that is too large to prepare."""

import pytest

from feedline_server.data import PathResolver
from feedline_server.errors import Invalid
from feedline_server.jobs.admin import offline
from feedline_server.spec.job import JobSpec


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.setattr(offline, "_SMALL_JOB", 0)
    for name in ("de", "en"):
        (tmp_path / f"{name}.jsonl").write_text(f'{{"lang": "{name}"}}\n')

    def warnings(expand, **change):
        sources = {"web": {"path": "*.jsonl", "expand": expand}}
        spec = JobSpec(name="j", batch_size=1, sources=sources, schedule=[{"step": 5, **change}])
        return offline.check_job(spec, PathResolver(tmp_path))[0].warnings

    return warnings


@pytest.mark.parametrize(
    ("expand", "change"),
    [
        ("file", {"weights": {"web/dee": 1}}),
        ("file", {"sources": {"web/dee": None}}),
        ("file", {"exclude": {"web/dee": [{"file": "de.jsonl", "row": 0}]}}),
        ({"column": "lang"}, {"weights": {"wep/dee": 1}}),
    ],
)
def test_a_misspelt_part_is_caught(check, expand, change):
    with pytest.raises(Invalid, match=r"schedule\.0: .*no source 'we./dee'"):
        check(expand, **change)


def test_only_a_columns_values_are_named_as_unchecked(check):
    assert check("file", weights={"web/de": 1}) == []
    assert check({"column": "lang"}, weights={"web": 1}) == []
    (warning,) = check({"column": "lang"}, weights={"web/dee": 1})
    assert "'web/dee', which is not checked yet" in warning
