"""Options that several verbs share. Each can also be set as FEEDLINE_<NAME>."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

DEFAULT_STORE = ".feedline/state.db"
DEFAULT_CACHE = Path(".feedline/cache")
DEFAULT_CACHE_SIZE = "100GB"

Store = Annotated[
    str, Option(envvar="FEEDLINE_STORE", help="Where jobs are kept: a SQLite file or redis://...")
]
CACHE_HELP = "The folder for prepared data. Replicas share it."
Cache = Annotated[Path, Option(envvar="FEEDLINE_CACHE", help=CACHE_HELP)]
CacheSize = Annotated[
    str,
    Option(envvar="FEEDLINE_CACHE_SIZE", help="The most disk for streamed data, such as 500GB."),
]
Dask = Annotated[
    str | None,
    Option(
        envvar="FEEDLINE_DASK",
        metavar="ADDRESS",
        help="Prepare data on the Dask cluster with this scheduler. It must share the cache.",
    ),
]
NoFastTokenizer = Annotated[
    bool,
    Option(
        "--no-fast-tokenizer",
        envvar="FEEDLINE_NO_FAST_TOKENIZER",
        help="Tokenize only with the `tokenizers` library: the same ids, more slowly.",
    ),
]
AllowImport = Annotated[
    list[str] | None,
    Option(envvar="FEEDLINE_ALLOW_IMPORT", help="A module that a source's `transform` may use."),
]

DEFAULT_URL = "127.0.0.1:7471"
DEFAULT_TIMEOUT = 10.0

Job = Annotated[str, Argument(help="The job's name.")]
Url = Annotated[
    str, Option(envvar="FEEDLINE_URL", help="The server's REST URL, or several with commas.")
]
Timeout = Annotated[
    float, Option(envvar="FEEDLINE_TIMEOUT", help="Seconds to keep trying to reach a server.")
]
AsJson = Annotated[bool, Option("--json", envvar="FEEDLINE_JSON", help="Print the answer as JSON.")]
NoWait = Annotated[
    bool, Option("--no-wait", envvar="FEEDLINE_NO_WAIT", help="Do not wait for preparation.")
]


def choose_engine(no_fast_tokenizer: bool) -> None:
    """Pass the flag on as the variable that a `Preparer` reads, in a program as under a verb."""
    os.environ["FEEDLINE_NO_FAST_TOKENIZER"] = str(int(no_fast_tokenizer))
