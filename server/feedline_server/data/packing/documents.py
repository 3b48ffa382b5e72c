"""Where the selected documents are in their token files. No token is read."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from feedline_server.data.cache.sample_files import joined_name
from feedline_server.data.cache.shard_files import LABEL, TARGET, TRUNCATED, ShardReader, lengths_of
from feedline_server.data.cache.token_files import TokenFiles, starts_of
from feedline_server.data.packing.segments import BLOCK, DOCUMENT, UNSTATED
from feedline_server.data.packing.subsets import Selected

Homes = list[tuple[int, int]]
"""For each shard file: the token file that has its ids, and what to add to their positions."""


def find_homes(
    folder: Path, parts: ShardReader, tokens: TokenFiles
) -> tuple[Homes, dict[int, str]]:
    """Also return the type of each token file that had to be written into the layout's folder.

    A segment must be one slice, and release 0.1.0 spread a long 1-D array over its shard's files.
    """
    homes: Homes = []
    joined = {}
    for contents in parts.contents:
        first = len(homes)
        own = range(first, first + len(contents.meta["parts"]))
        if "flat" in contents.meta:
            homes += [(first, 0)] * len(own)
        elif len(own) < 2 or parts.row_numbers(first)[-1] != parts.row_numbers(first + 1)[0]:
            homes += [(part, 0) for part in own]
        else:
            dtype = np.asarray(tokens.ids(own[-1])).dtype  # The last is the widest.
            with (folder / joined_name(first)).open("wb") as file:
                for part in own:
                    homes.append((first, file.tell() // dtype.itemsize))
                    file.write(np.asarray(tokens.ids(part), dtype).data)
            joined[first] = dtype.str
    return homes, joined


def documents(selected: Iterable[Selected], homes: Homes) -> Iterator[NDArray[Any]]:
    """Yield blocks of `DOCUMENT`. Each part's last is held back, as it may go on in the next."""
    last = np.empty(0, DOCUMENT)
    for selection in filter(lambda selection: len(selection.entries), selected):
        lengths = lengths_of(selection.part)[selection.chosen]
        firsts = np.flatnonzero(selection.opens)
        last["length"] += lengths[: firsts[0] if len(firsts) else None].sum()
        if len(firsts):
            found = _described(selection, *homes[selection.number])
            found["length"] = np.add.reduceat(lengths, firsts)
            whole, held, last = found[:-1], last, found[-1:]
            yield from [held] * len(held)
            yield from (whole[first : first + BLOCK] for first in range(0, len(whole), BLOCK))
    yield from [last] * len(last)


def _described(selection: Selected, file: int, shift: int) -> NDArray[Any]:
    part, places = selection.part, np.flatnonzero(selection.chosen)[selection.opens]
    found = np.empty(len(places), DOCUMENT)
    found["file"], found["start"] = file, shift + starts_of(part)[places]
    found["record"] = selection.entries[selection.opens]
    found["labelled"] = found["truncated"] = UNSTATED
    if TRUNCATED in part.schema.names:
        found["truncated"] = part[TRUNCATED].to_numpy(zero_copy_only=False)[places]
    if TARGET in part.schema.names:
        found["labelled"] = np.asarray(pc.list_value_length(part[TARGET]))[places]
    elif LABEL in part.schema.names:
        found["labelled"] = 1
    return found
