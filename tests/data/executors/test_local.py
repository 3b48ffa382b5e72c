"""Local workers: how many there are, who gets them, and how they end."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from feedline_server.data.executors.local import LocalExecutor
from feedline_server.data.executors.worker import WorkersDied, workers_that_fit
from tests.support.programs import require

GIB = 1 << 30


@pytest.fixture
def workers():
    with LocalExecutor(1) as executor:
        yield executor


def from_another_thread(workers, *call):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(workers.submit, *call).result()


def test_a_caller_is_neither_held_up_nor_broken_by_another(workers):
    first = workers.submit(os.getpid).result()
    endless = [workers.submit(time.sleep, 3600) for _ in range(2)]
    assert from_another_thread(workers, os.getpid).result() != first
    with pytest.raises(WorkersDied):
        from_another_thread(workers, os._exit, 1).result()
    assert not any(future.done() for future in endless)
    workers.shutdown()
    assert all(future.exception() for future in endless)
    assert not psutil.pid_exists(first)


@pytest.mark.parametrize(
    ("call", "how"),
    [
        ((signal.raise_signal, signal.SIGKILL), "killed, or out of memory"),
        ((signal.raise_signal, signal.SIGALRM), "it ended with signal 14 "),
        ((threading.Lock,), "it ended with exit code 1"),
    ],
)
def test_only_a_worker_that_is_killed_may_have_lacked_memory(workers, call, how):
    assert workers.submit(*call).exception().how.startswith(how)


def test_a_worker_starts_in_a_working_directory_that_it_may_not_enter(tmp_path):
    program = """
import os
from feedline_server.data.executors.local import LocalExecutor
os.chmod(".", 0)
print(LocalExecutor(1).submit(abs, -3).result())
"""
    no_privileges = [] if os.getuid() else [require("setpriv"), "--bounding-set=-all"]
    command = [*no_privileges, sys.executable, "-c", program]
    said = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()[-1]
    tmp_path.chmod(0o700)
    assert said == "3"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_worker_leaves_a_request_to_stop_to_its_parent(workers, number):
    assert workers.submit(signal.raise_signal, number).result() is None


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the score")
def test_a_worker_is_the_first_to_be_killed_for_memory(workers):
    assert workers.submit(Path("/proc/self/oom_score_adj").read_text).result() == "1000\n"


@pytest.mark.skipif(not find_spec("torch"), reason="PyTorch is not installed")
def test_pytorch_is_hidden_from_tokenizers_but_not_from_transforms(workers):
    assert workers.submit_without_torch(find_spec, "torch").result() is None
    assert workers.submit(find_spec, "torch").result().name == "torch"


@pytest.mark.parametrize("end", ["pass", "os.kill(os.getpid(), 9)"])
def test_a_program_ends_without_a_word_and_without_its_workers(end):
    program = f"""
import os
from feedline_server.data.executors.local import LocalExecutor
print(LocalExecutor(1).submit(abs, -3).result(), flush=True)
{end}
"""
    # The pipes close only once every process that inherited them has ended.
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, capture_output=True, timeout=50, check=False)
    assert (done.stdout, done.stderr) == (b"3\n", b"")


@pytest.mark.parametrize(
    ("line", "files", "count"),
    [
        ("0::/", {"memory.max": GIB // 4}, 1),
        ("0::/pod/box", {"pod/box/memory.max": "max", "pod/memory.max": 3 * GIB // 2}, 2),
        ("4:memory:/docker/unseen", {"memory/memory.limit_in_bytes": 2 * GIB}, 3),
    ],
)
def test_workers_are_counted_by_the_memory_of_the_container(tmp_path, line, files, count):
    files = {f"sys/fs/cgroup/{name}": limit for name, limit in files.items()}
    for name, text in (files | {"proc/self/cgroup": f"5:devices:/\n{line}"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert workers_that_fit(tmp_path) == count


def test_a_worker_that_is_started_early_takes_the_next_task():
    before = set(psutil.Process().children())
    with LocalExecutor(1) as executor:
        executor.start_workers(3)
        executor.start_workers(3)
        started = {child.pid for child in set(psutil.Process().children()) - before}
        assert executor.submit(os.getpid).result() in started
        assert len(executor._idle) == 1
