"""Options that several verbs share. Each can also be set as FEEDLINE_<NAME>."""

from pathlib import Path
from typing import Annotated

from typer import Option

DEFAULT_STORE = ".feedline/state.db"
DEFAULT_CACHE = Path(".feedline/cache")

Store = Annotated[
    str, Option(envvar="FEEDLINE_STORE", help="Where jobs are kept: a SQLite file or redis://...")
]
Cache = Annotated[
    Path, Option(envvar="FEEDLINE_CACHE", help="The folder for prepared data. Replicas share it.")
]
