"""Plain text, as one column `text`: a record for each line, each paragraph or the whole file."""

from collections.abc import Iterator

import numpy as np

from .chunk import Chunk, InputFile, ReadOptions
from .lines import read_lines


def read(file: InputFile, options: ReadOptions) -> Iterator[Chunk]:
    """A blank record is counted and left out; it keeps its row, so rows follow the lines."""
    units = {"line": _lines, "paragraph": _paragraphs, "file": _whole}[options.text_unit]
    row = 0
    for texts, done in units(file):
        kept = [index for index, text in enumerate(texts) if text.strip()]
        columns = {"text": [texts[index] for index in kept]}
        rows = row + np.array(kept, np.int64)
        yield Chunk(file.name, columns, rows, done, skipped={"empty": len(texts) - len(kept)})
        row += len(texts)


def _lines(file: InputFile) -> Iterator[tuple[list[str], int]]:
    for _, lines, done in read_lines(file):
        yield [line.removesuffix("\n") for line in lines], done


def _paragraphs(file: InputFile) -> Iterator[tuple[list[str], int]]:
    paragraph: list[str] = []
    for lines, done in _lines(file):
        finished = []
        for line in lines:
            if line.strip():
                paragraph.append(line)
            elif paragraph:
                finished.append("\n".join(paragraph))
                paragraph = []
        yield finished, done
    if paragraph:
        yield ["\n".join(paragraph)], file.size


def _whole(file: InputFile) -> Iterator[tuple[list[str], int]]:
    yield ["".join(line for _, lines, _ in read_lines(file) for line in lines)], file.size
