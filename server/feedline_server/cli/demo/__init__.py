"""`feedline demo`."""

import signal
import sys
import tempfile
from pathlib import Path


def demo() -> None:
    """Reweight a live job, kill its server, and check the batches against a replay."""
    from feedline_server.cli.demo.story import tell

    # An exit unwinds the stack, which ends the processes and removes the folder.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="feedline-demo-") as folder:
        tell(Path(folder))
