"""The `feedline` command. Each verb imports what it needs when it runs, so that all start fast."""

import sys

import typer

from feedline_server.cli import demo, serve
from feedline_server.cli.terminal import complain

app = typer.Typer(
    help="Training batches over gRPC, from a mixture that can change while training runs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(serve.serve)
app.command()(demo.demo)


def main() -> None:
    """Run the command. An error that is the user's to mend gets its message and no traceback."""
    try:
        app(prog_name="feedline")
    except Exception as error:
        from feedline import FeedlineError
        from feedline_server.jobs.errors import EXPECTED

        if not isinstance(error, (FeedlineError, *EXPECTED)):
            raise
        complain(str(error))
        sys.exit(1)
