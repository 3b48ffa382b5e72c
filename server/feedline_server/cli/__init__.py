"""The `feedline` command.

Each verb imports what it needs when it runs, so that all start fast. Most call a server through the
client's `Control`. Start with the list of verbs below, or with `serve.py`.
"""

import os
import signal
import sys
from collections.abc import Callable

import typer

from feedline_server.cli import archive, backups, changes, data, demo, jobs, serve
from feedline_server.cli.environment import Verb, name_the_user
from feedline_server.cli.terminal import complain

app = typer.Typer(
    help="Training batches over gRPC, from a mixture that can change while training runs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _register(panel: str, *verbs: Callable[..., None]) -> None:
    for verb in verbs:
        app.command(cls=Verb, rich_help_panel=panel)(verb)


_register("Run", serve.serve, demo.demo)
_register("Data", data.check, data.prepare, data.verify, data.prune)
_register("Jobs", jobs.submit, jobs.status, jobs.inspect, jobs.find, jobs.delete)
_register("Changes", changes.weights, changes.add, changes.swap, changes.remove)
_register(
    "Changes", changes.append, changes.exclude, changes.change, changes.history, changes.cancel
)
_register("Rewind and backup", archive.rewind, archive.fork, archive.export)
_register("Rewind and backup", backups.backup, backups.restore)


def main() -> None:
    """Run the command. An error that is the user's to mend gets its message and no traceback."""
    name_the_user()
    if sys.argv[1:2] == ["serve"]:  # It may be told to stop while it is still being imported.
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    try:
        app(prog_name="feedline")
    except Exception as error:
        from feedline import FeedlineError
        from feedline_server.errors import ServerError

        if not isinstance(error, (FeedlineError, ServerError)):
            raise
        complain(str(error))
        sys.exit(1)
