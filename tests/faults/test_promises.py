"""The checks themselves: each fails on a history that breaks its promise."""

from pathlib import Path

import pytest

from tests.faults import promises
from tests.faults.corpus import Corpus
from tests.faults.promises import BrokenPromise, Receipt

REWEIGHT = Receipt({"weights": {"a": 9, "b": 1, "c": 0}, "note": "reweight"}, id=1, step=0)
ROWS, APPEND = Corpus(Path()), {"append": {"a": "a7-.jsonl"}}
ENTRY = {"id": 1, "state": "scheduled", "step": 0, "note": "reweight"}


@pytest.mark.parametrize(
    ("promise", "history"),
    [
        ("Durable change", ([REWEIGHT], [])),
        ("Durable change", ([REWEIGHT], [ENTRY | {"step": 1}])),
        ("Durable change", ([REWEIGHT], [ENTRY, ENTRY | {"id": 2}])),
        ("Durable change", ([REWEIGHT], [ENTRY | {"state": "failed", "error": "no reason"}])),
        ("Deterministic", ([["a-0"]], [["a-1"]])),
        ("Atomic change", ([["a-0"] * 12], {0: [{"batch_size": 24}]})),
        ("Atomic change", ([[[1] * 8] * 12], {0: [{"seq_len": 3}]})),
        ("Exact mixture", ([["a-0", "b-0"]] * 10, {0: [REWEIGHT.request]})),
        ("Once per epoch", ([["a-0"], ["a-0"]], {}, ROWS)),
        ("Once per epoch", ([[[1, 0]], [[1, 0]]], {}, Corpus(Path(), packed=True))),
        ("Once per epoch", ([ROWS.items("a-"), ["a-0"]], {0: [APPEND]}, ROWS)),
    ],
)
def test_a_bad_history_is_refused_under_the_name_of_its_promise(promise, history):
    check = getattr(promises, "check_" + promise.lower().replace(" ", "_"))
    with pytest.raises(BrokenPromise, match=promise):
        check(*history)


@pytest.mark.parametrize(("item", "why"), [("a-0", "excluded"), ("a7-0", "not yet appended")])
def test_an_item_that_the_log_does_not_allow_breaks_a_change(item, why):
    requests = {0: [{"exclude": {"a": [{"file": "a-.jsonl", "row": 0}]}}], 1: [APPEND]}
    with pytest.raises(BrokenPromise, match=f"Atomic change.*{why}"):
        promises.check_once_per_epoch([[item]], requests, ROWS)
