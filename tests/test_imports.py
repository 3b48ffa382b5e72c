"""Imports point one way: cli -> api -> jobs -> order, data, store. The client stands alone."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
CLIENT = ROOT / "client" / "feedline"
SERVER = ROOT / "server" / "feedline_server"

# What each part may import, besides itself.
SHARED = {"errors", "limits", "util"}
DATA = {
    "data.schema": set(),
    "data.progress": set(),
    "data.formats": {"spec", "data.schema"},
    "data.cache": {"spec", "data.schema"},
    "data.executors": {"data.cache", "data.progress"},
    "data.packing": {"spec", "data.schema", "data.progress", "data.cache"},
    "data.tokenization": {"spec", "data.schema", "data.cache", "data.formats"},
    "data.datasets": {"order", "data.schema", "data.cache", "data.tokenization"},
    "data.preprocess": {
        *("spec", "data.schema", "data.progress", "data.cache", "data.formats"),
        "data.tokenization",
    },
    "data.files": {"spec", "data.cache", "data.formats", "data.preprocess"},
}
DATA["data.prepare"] = {"spec", *DATA}
DATA["data"] = {*DATA}
BELOW_JOBS = {"spec", "order", "store", *DATA}
BELOW_SERVING = {*BELOW_JOBS, "jobs.state", "jobs.changes", "jobs.batches", "jobs.status"}
JOBS = {
    "jobs": set(),
    "jobs.state": BELOW_JOBS,
    "jobs.changes": {*BELOW_JOBS, "jobs.state"},
    "jobs.batches": {*BELOW_JOBS, "jobs.state"},
    "jobs.status": {*BELOW_JOBS, "jobs.state", "jobs.batches"},
    "jobs.serving": BELOW_SERVING,
    "jobs.admin": BELOW_SERVING,
}
TOP = {"", "__main__", "cli", "embedding"}
LAYERS = {
    **{part: set() for part in (*SHARED, "store", "spec")},
    **DATA,
    **JOBS,
    "api": {*BELOW_JOBS, *JOBS},
    **{part: {"api", *BELOW_JOBS, *JOBS, *TOP} for part in TOP},
}
SERVER_PARTS = {part: SHARED | below for part, below in LAYERS.items()} | {"order": {"util"}}

SINGLE = {"errors", "frames", "outlook", "v1", "_checkpoint", "_checks", "_credentials"}
WIRE = {"v1", "_wire", "_malloc", "_gather"}
STACK = ["_batches", "_rpc", "_distributed", "loader", "_load", "integrations"]
CLIENT_PARTS = {
    **dict.fromkeys((*SINGLE, *WIRE, "control"), SINGLE | WIRE),
    **{part: {*SINGLE, *WIRE, *STACK[:height]} for height, part in enumerate(STACK)},
    "": {*SINGLE, "control", "loader", "_load"},
}
MOST_MODULES = 15

# Libraries with no I/O, clock or random state.
PURE = {
    *("__future__", "abc", "bisect", "collections", "dataclasses", "decimal", "enum", "fractions"),
    *("functools", "hashlib", "heapq", "itertools", "math", "operator", "struct", "typing"),
    *("threading", "numpy", "xxhash"),
}


def module_of(file, package):
    return ".".join(file.relative_to(package.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


def imports(package, within=""):
    """Each (module, dotted name) that a package imports, inside functions too."""
    for file in (package / within).rglob("*.py"):
        module = module_of(file, package)
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((module, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((module, f"{node.module}.{alias.name}") for alias in node.names)


def library(name):
    return name.partition(".")[0]


def part_of(name, parts):
    """The innermost of the parts that holds a dotted name; "" is the package's own __init__."""
    inner = f"{name.partition('.')[2]}."
    return max((part for part in parts if inner.startswith(f"{part}.")), key=len, default="")


BOTH = pytest.mark.parametrize(
    ("package", "parts"), [(SERVER, SERVER_PARTS), (CLIENT, CLIENT_PARTS)], ids=["server", "client"]
)


@BOTH
def test_every_module_has_a_layer(package, parts):
    assert not [
        file
        for file in package.rglob("*.py")
        if part_of(module_of(file, package), parts) in ("", "data", "jobs")
        and module_of(file, package).partition(".")[2] not in ("", "data", "jobs")
    ]


@BOTH
def test_a_layer_imports_only_those_below_it(package, parts):
    assert not [
        (module, name)
        for module, name in imports(package)
        if library(name) == package.name
        and part_of(name, parts) not in {(own := part_of(module, parts)), *parts[own]}
    ]


@BOTH
def test_every_package_is_small_and_explained(package, parts):
    for init in package.rglob("__init__.py"):
        assert len(list(init.parent.glob("*.py"))) <= MOST_MODULES, init.parent
        assert ast.get_docstring(ast.parse(init.read_bytes())), init


def test_the_lower_layers_share_only_the_wire_with_the_client():
    assert not [
        (module, name)
        for module, name in imports(SERVER)
        if library(name) == "feedline"
        and part_of(module, SERVER_PARTS) not in TOP
        and part_of(name, CLIENT_PARTS) not in WIRE
    ]


def test_order_is_pure():
    assert not [
        (module, name)
        for module, name in imports(SERVER, "order")
        if library(name) not in {*PURE, "feedline_server"}
        or name.startswith("numpy.random")
        or (".util." in name and ".util.arrays." not in name)
    ]


def test_the_client_imports_the_server_only_to_load():
    importers = {module for module, name in imports(CLIENT) if library(name) == "feedline_server"}
    assert importers == {"feedline._load"}


def test_importing_the_client_loads_no_framework():
    program = "import sys, feedline; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"torch", "transformers", "feedline_server"} & set(loaded)
