"""What tests of real processes share: ports to listen on, and waiting without guessing."""

import itertools
import os
import socket
import time

# Below the range that kernels hand to outgoing connections, so that nothing takes the port of a
# killed server before it restarts.
_PORTS = range(20_000, 32_000)
_offsets = itertools.count(os.getpid() * 101)


def free_port():
    """A loopback port that is free, and that no other xdist worker is ever given."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    ours = _PORTS[worker % workers :: workers]
    for offset in itertools.islice(_offsets, len(ours)):
        port = ours[offset % len(ours)]
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port
    raise RuntimeError(f"No port is free between {_PORTS.start} and {_PORTS.stop}.")


def wait_until(condition, what, timeout=30.0):
    """Poll `condition` and return its first true value, or fail naming `what` was awaited."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"Waited {timeout:g} s in vain for: {what}")
        time.sleep(0.01)
    return value
