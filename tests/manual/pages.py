"""The manual's pages, and the fenced blocks in them."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])

_BLOCK = re.compile(
    r'^```(?P<language>\w+)(?: title="(?P<file>[^"]+)")?\n(?P<code>.*?)^```\n'
    r"(?:\n```text\n(?P<output>.*?)^```\n)?",
    re.DOTALL | re.MULTILINE,
)


@dataclass(frozen=True)
class Block:
    page: Path
    line: int
    """The number of the line that opens it."""
    language: str
    file: str | None
    """The name to save it under, from `title="job.yaml"`."""
    code: str
    output: str | None
    """What it prints, from a `text` block with no prose in between."""


def blocks(page, *headings):
    """A page's blocks: all, or those of the sections with these `##` headings."""
    text = page.read_text()
    spans = [_section(text, heading) for heading in headings] or [(0, len(text))]
    return [
        Block(page, text.count("\n", 0, found.start()) + 1, **found.groupdict())
        for span in spans
        for found in _BLOCK.finditer(text, *span)
    ]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def _section(text, heading):
    start = text.index(f"\n## {heading}\n")
    return start, f"{text}\n## ".index("\n## ", start + 1)
