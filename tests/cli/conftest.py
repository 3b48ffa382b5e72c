import signal
import sys

import pytest

from feedline_server.cli import main


@pytest.fixture
def verb(tmp_path, monkeypatch, capsys):
    """Runs a verb with some FEEDLINE_ variables, and returns its exit code and its errors."""
    monkeypatch.chdir(tmp_path)

    def run(*words, **variables):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(f"FEEDLINE_{name}", str(value))
            patch.setattr(sys, "argv", ["feedline", *map(str, words)])
            with pytest.raises(SystemExit) as end:
                main()
        return end.value.code, capsys.readouterr().err

    handler = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture
def feedline(monkeypatch, capsys):
    """Runs a verb, and returns its output or, if it is to fail, its errors."""

    def run(*words, fails=False):
        monkeypatch.setattr("sys.argv", ["feedline", *map(str, words)])
        with pytest.raises(SystemExit) as end:
            main()
        printed = capsys.readouterr()
        assert end.value.code == int(fails), printed.err
        return printed.err if fails else printed.out

    return run
