"""The lines of a text file, whatever its byte-order mark and line ends."""

import codecs
import io
from collections.abc import Iterator

from feedline_server.data.errors import DataError

from .chunk import CHUNK_BYTES, CHUNK_ROWS, InputFile

# UTF-32 comes first because its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_lines(file: InputFile) -> Iterator[tuple[int, list[str], int]]:
    """Yield runs of lines, each with its first line's number and the bytes read so far.

    LF, CRLF and CR end a line and arrive as LF; U+2028 and its kin do not.
    """
    with file.path.open("rb") as raw:
        encoding = _detect(file, raw.peek(4)[:64])
        number = 1
        with io.TextIOWrapper(raw, encoding, errors="surrogateescape") as text:
            try:
                while lines := text.readlines(CHUNK_BYTES):
                    _check(file, number, lines, encoding)
                    for start in range(0, len(lines), CHUNK_ROWS):
                        yield number + start, lines[start : start + CHUNK_ROWS], raw.tell()
                    number += len(lines)
            except UnicodeDecodeError as error:
                raise _undecodable(f"{file.name}, from line {number} on", encoding) from error


def _detect(file: InputFile, head: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    if b"\0" in head:
        raise DataError(
            f"{file.name} starts with zero bytes: it is binary, or UTF-16 without a byte-order "
            "mark. Save it as UTF-8."
        )
    return "utf-8-sig"


def _check(file: InputFile, first: int, lines: list[str], encoding: str) -> None:
    """Bad bytes are let through as surrogates and found here, where their line is known."""
    for number, line in enumerate(lines, first):
        if not line.isascii():
            try:
                line.encode()
            except UnicodeEncodeError:
                raise _undecodable(f"{file.name}, line {number}", encoding) from None


def _undecodable(place: str, encoding: str) -> DataError:
    return DataError(
        f"{place}: not valid {encoding.removesuffix('-sig').upper()}. The file is cut short or in "
        "another encoding, such as Windows-1252. Save it as UTF-8."
    )
