"""Imports point one way: cli -> api -> jobs -> order, data, store. The client stands alone."""

import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
CLIENT = ROOT / "client" / "feedline"
SERVER = ROOT / "server" / "feedline_server"

# The parts of the server that each part may import, besides itself.
BELOW_JOBS = {"errors", "order", "data", "store"}
TOP = {"__init__", "__main__", "cli", "embedding"}
ALLOWED = {
    **{part: set() for part in BELOW_JOBS},
    "jobs": BELOW_JOBS,
    "api": {"jobs", *BELOW_JOBS},
    **{part: {"api", "jobs", *BELOW_JOBS, *TOP} for part in TOP},
}

# Libraries with no I/O, clock or random state.
PURE = {
    *("__future__", "abc", "bisect", "collections", "dataclasses", "decimal", "enum", "fractions"),
    *("functools", "hashlib", "heapq", "itertools", "math", "operator", "struct", "typing"),
    *("threading", "numpy", "xxhash"),
}


def imports(package, part=""):
    """Each (file, dotted name) that a part of a package imports, inside functions too."""
    for file in [*(package / part).rglob("*.py"), *package.glob(f"{part}.py")]:
        where = file.relative_to(package.parent)
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((str(where), alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                relative = "." * node.level + (node.module or "")
                module = resolve_name(relative, ".".join(where.parent.parts))
                yield from ((str(where), f"{module}.{alias.name}") for alias in node.names)


def library(name):
    return name.partition(".")[0]


def server_part(name):
    part = name.removeprefix("feedline_server").lstrip(".").partition(".")[0]
    return part if part in ALLOWED else "__init__"


def test_every_part_of_the_server_has_a_layer():
    parts = {Path(file.relative_to(SERVER).parts[0]).stem for file in SERVER.rglob("*.py")}
    assert parts <= ALLOWED.keys()


@pytest.mark.parametrize("part", sorted(ALLOWED))
def test_a_layer_imports_only_those_below_it(part):
    assert not [
        (file, name)
        for file, name in imports(SERVER, part)
        if library(name) == "feedline_server" and server_part(name) not in {part, *ALLOWED[part]}
    ]


def test_order_is_pure():
    assert not [
        (file, name)
        for file, name in imports(SERVER, "order")
        if library(name) not in {*PURE, "feedline_server"} or name.startswith("numpy.random")
    ]


def test_the_client_never_imports_the_server():
    assert not [pair for pair in imports(CLIENT) if library(pair[1]) == "feedline_server"]


def test_importing_the_client_loads_no_framework():
    program = "import sys, feedline; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"torch", "transformers", "feedline_server"} & set(loaded)
