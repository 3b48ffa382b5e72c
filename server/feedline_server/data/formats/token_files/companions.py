"""Token files come in sets. Each set is one input: its ids, with the others as its companions."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from feedline_server.data.formats.base import InputFile
from feedline_server.errors import DataError

COMPANIONS = {
    "megatron": (".bin", ".idx"),
    "datatrove": (".ds", ".ds.index", ".ds.loss", ".ds.metadata"),
}
"""The suffixes of a set of token files: its ids, its index, and those that it may also have."""
Find = Callable[[str], InputFile | None]
"""Gives the file of a name, if there is one."""
_ADVICE = {
    "megatron": "Put it there. For ids without an index, set `format: bin` and `dtype`.",
    "datatrove": "Put it there.",
}


def with_companions(files: Sequence[InputFile], find: Find) -> list[InputFile]:
    """Return the files with each set as one, whichever of its members were named."""
    listed, inputs = {file.name: file for file in files}, {}
    for file in files:
        if (suffixes := COMPANIONS.get(file.format)) is None:
            inputs[file.name] = file
        elif (stem := _stem(file, suffixes)) + suffixes[0] not in inputs:
            members = {each: listed.get(stem + each) or find(stem + each) for each in suffixes}
            if lacking := [each for each in suffixes[:2] if members[each] is None]:
                raise DataError(
                    f"{file.name} has no {stem}{lacking[0]} beside it. {_ADVICE[file.format]}"
                )
            ids, *others = (replace(m, format=each) for each, m in members.items() if m)
            inputs[ids.name] = replace(ids, format=file.format, companions=tuple(others))
    return list(inputs.values())


def _stem(file: InputFile, suffixes: Sequence[str]) -> str:
    for suffix in suffixes:
        if file.name.endswith(suffix):
            return file.name.removesuffix(suffix)
    raise DataError(
        f"{file.name} is not named as {file.format} files are ({', '.join(suffixes)}). If it is "
        "compressed, unpack it. If it is no data, give `path` a glob that leaves it out."
    )
