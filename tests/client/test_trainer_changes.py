"""What a loader's own changes can ask for, and what a later run is told of them."""

import pytest

from feedline import InvalidError


def test_a_partial_change_leaves_the_other_weights(service):
    with service.loader(service.job()) as loader:
        with pytest.raises(InvalidError, match="none is given for 'b'"):
            loader.change(weights={"a": 3})
        with pytest.raises(InvalidError, match="partial must be True or False"):
            loader.change(weights={"a": 3}, partial="yes")
        loader.change(weights={"a": 3}, partial=True)
        assert loader.outlook().shares == {"a": 0.75, "b": 0.25}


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
