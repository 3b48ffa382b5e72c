"""The benchmark reports what it could not measure."""

from functools import partial
from importlib import import_module
from itertools import count

from benchmarks.throughput.race import Entrant
from benchmarks.throughput.report import Report


def test_a_peer_that_is_not_installed_is_missing_and_has_no_figure(capsys):
    report = Report(rounds=1, seconds=0.02)
    absent = Entrant(partial(import_module, "no_such_peer"), 1)
    results = report.race("Counting", {"ours": Entrant(count, 1), "theirs": absent})
    report.ratio("Against them", results["ours"], [results["theirs"]], 2)
    assert results["ours"].rate > 0
    assert not results["theirs"].rates
    printed = capsys.readouterr().out
    assert "missing: No module named 'no_such_peer'" in printed
    assert "Against them: not measured" in printed
