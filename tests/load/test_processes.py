"""`feedline.load` in scripts, notebooks and launches, and what it leaves behind."""

import gc
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import nbformat
import psutil
import pytest
from nbclient import NotebookClient

import feedline

ROWS = [{"id": n} for n in range(8)]
START = f"import feedline, os\nrows = {ROWS}\n"
# With a tokenizer, the data is prepared by a worker process.
LOAD = (
    "loader = feedline.load([{'text': 'a'}] * 8, batch_size=2, format='numpy', mode='pad', "
    "seq_len=4, tokenizer='bytes')\n"
)


def processes():
    """The others that work in the test's folder, after time to notice that their parent is dead."""
    here = [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(Path.cwd())]
    return psutil.wait_procs([p for p in here if p.pid != os.getpid()], timeout=10)[1]


def leftovers(tmp_path):
    files = *tmp_path.glob("tmp/feedline-*/*"), *Path().glob(".feedline/cache/jobs/*")
    return [*processes(), *files]


def script(text, *launcher):
    Path("train.py").write_text(START + text)
    command = [sys.executable, *launcher, "train.py"]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_a_script_needs_no_guard_and_no_close(tmp_path):
    done = script(LOAD + "print(next(loader))")
    assert (done.returncode, done.stdout.count("input_ids")) == (0, 1)
    assert all(line.startswith("data: ") for line in done.stderr.splitlines())  # Only progress.
    assert not leftovers(tmp_path)


def test_what_a_killed_script_leaves_goes_with_the_next_call(tmp_path):
    done = script(LOAD + "os.kill(os.getpid(), 9)")
    assert done.returncode == -9
    assert leftovers(tmp_path)
    feedline.load(ROWS, batch_size=2).close()
    assert not leftovers(tmp_path)


def test_a_loader_that_is_dropped_ends_its_server(tmp_path):
    gc.collect()
    gc.disable()
    try:
        assert sum(1 for _ in feedline.load(ROWS, batch_size=2, format="numpy")) == 4
        assert "feedline-server" not in [thread.name for thread in threading.enumerate()]
    finally:
        gc.enable()
    assert not leftovers(tmp_path)


@pytest.mark.filterwarnings("ignore")  # The kernel's libraries warn of their own matters.
def test_it_works_in_a_notebook(tmp_path):
    cell = LOAD + "len(list(loader))"
    notebook = nbformat.v4.new_notebook(
        cells=[*map(nbformat.v4.new_code_cell, [START, cell, cell])]
    )
    NotebookClient(notebook).execute()
    shown = [[output.get("data") for output in cell.outputs][-1:] for cell in notebook.cells]
    assert shown == [[], [{"text/plain": "4"}], [{"text/plain": "4"}]]
    assert not leftovers(tmp_path)


def test_the_ranks_of_a_launch_share_one_job(tmp_path):
    program = """
import json, pathlib, time
rank, others = int(os.environ["RANK"]), [{"id": n} for n in range(100, 108)]
def meet(name):
    pathlib.Path(f"{name}{rank}").touch()
    while not pathlib.Path(f"{name}{1 - rank}").exists():
        time.sleep(0.01)
def ids(batches):
    return [n for batch in batches for n in batch["id"].tolist()]

loader = feedline.load({"a": rows, "b": others}, batch_size=4, format="numpy")
seen = {"epoch": ids(loader)}
loader.change(weights={"a": 1, "b": 0})
seen |= {"changed": ids(loader), "state": loader.state_dict()}
meet("saved")
if rank:
    feedline.Control(loader.url).change(loader.job, weights={"a": 0, "b": 1}, step=10_000)
meet("steered")
seen["log"] = len(feedline.Control(loader.url).changes(loader.job))
try:
    second = feedline.load(rows[rank:], batch_size=4)
except feedline.ConflictError as error:
    seen["error"] = str(error)
meet("loaded")
pathlib.Path(f"{rank}.json").write_text(json.dumps(seen))
"""
    done = script(program, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2")
    assert done.returncode == 0, done.stderr
    a, b = (json.loads(Path(f"{rank}.json").read_text()) for rank in range(2))
    assert sorted(a["epoch"] + b["epoch"]) == [*range(8), *range(100, 108)]
    assert max(a["changed"] + b["changed"]) < 100
    assert (a["state"], a["log"]) == (b["state"], 2)
    assert "The ranks gave load() different data" in (a | b)["error"]
    assert not leftovers(tmp_path)


def test_ranks_that_cannot_share_a_server_get_their_rows_and_a_warning(caplog):
    keys = {"batch_size": 4, "shuffle": False, "format": "numpy", "steps": 200}
    with feedline.load(ROWS, rank=1, world_size=2, **keys) as loader:
        assert [batch["id"].tolist() for batch in loader] == [[2, 3], [6, 7]] * 100
    assert "each has a server of its own" in caplog.text


def test_a_launch_on_several_machines_is_sent_to_a_server(monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "16", "LOCAL_WORLD_SIZE": "8"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(feedline.InvalidError, match="feedline serve"):
        feedline.load(ROWS, batch_size=16)


def test_the_thin_client_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "feedline_server", None)
    with pytest.raises(feedline.InvalidError, match="Install the whole package"):
        feedline.load(ROWS, batch_size=2)


def test_a_process_that_lightning_starts_later_shares_the_first_ones_job():
    """Lightning runs the script again in child processes, and gives them no RANK."""
    done = script("""
import subprocess, sys
try:
    loader = feedline.load(rows[int(os.environ.get("LOCAL_RANK", 0)):], batch_size=2)
except feedline.ConflictError as error:
    print(error)
else:
    launched = {"LOCAL_RANK": "1", "WORLD_SIZE": "2", "NODE_RANK": "0", "MASTER_PORT": "1"}
    if "LOCAL_RANK" not in os.environ:
        subprocess.run([sys.executable, "train.py"], env=os.environ | launched)
""")
    assert "The ranks gave load() different data" in done.stdout
