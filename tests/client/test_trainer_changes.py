"""What a loader's own changes can ask for, and what a later run is told of them."""

from pathlib import Path

import pytest

from feedline import InvalidError
from tests.support.servers import take
from tests.support.service import drawn


def test_a_partial_change_leaves_the_other_weights(service):
    with service.loader(service.job()) as loader:
        with pytest.raises(InvalidError, match="none is given for 'b'"):
            loader.change(weights={"a": 3})
        with pytest.raises(InvalidError, match="partial must be True or False"):
            loader.change(weights={"a": 3}, partial="yes")
        loader.change(weights={"a": 3}, partial=True)
        assert loader.outlook().shares == {"a": 0.75, "b": 0.25}


def test_files_are_appended_and_records_excluded_by_their_paths(service):
    job = service.job({"a": 9}, batch_size=1)
    old, new = Path(service.rows("a", 9)), Path(service.rows("n", 4))
    with service.loader(job) as loader:
        seen = take(loader, 2)
        banned = next(n for n in range(9) if [f"a{n}"] not in seen)
        loader.change(append={"a": new})
        loader.change(exclude={"a": [{"file": old, "row": banned}]})
        seen += take(loader, 10)
    assert sorted(drawn(seen, "a")) == [f"a{n}" for n in range(9) if n != banned]
    assert sorted(drawn(seen, "n")) == [f"n{n}" for n in range(4)]


def test_a_run_from_step_0_is_told_of_the_changes_that_an_earlier_trainer_made(service, caplog):
    job = service.job()

    def warnings_of_a_run(start_step):
        caplog.clear()
        with service.loader(job, start_step=start_step) as loader:
            next(loader)
            if not service.rest("GET", f"/v1/jobs/{job}/changes").json():
                loader.change(weights={"a": 0, "b": 1})
            next(loader)
        return caplog.messages

    assert warnings_of_a_run(0) == warnings_of_a_run(1) == []
    [warning] = warnings_of_a_run(0)
    assert "made 1 change(s), the first at step 1" in warning
    assert f"`feedline rewind {job} 0 --drop-changes`" in warning
    service.rest("POST", f"/v1/jobs/{job}/rewind", {"step": 0, "drop_changes": True})
    assert warnings_of_a_run(0) == []
