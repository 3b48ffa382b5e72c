"""The `feedline` command, which is also `python -m feedline_server`."""

import os
import signal
import sys


def main() -> None:
    """Run the command. `serve` may be told to stop while it is still being imported."""
    if sys.argv[1:2] == ["serve"]:
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    from feedline_server import cli

    cli.main()


if __name__ == "__main__":
    main()
