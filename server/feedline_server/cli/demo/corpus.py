"""Real text that every Python has: the standard library's code, and its reference prose."""

import json
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from pydoc_data.topics import topics


def write_corpus(folder: Path) -> dict[str, Path]:
    """Write each source as JSON Lines, and return the files by name."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    code = (module.read_text(encoding="utf-8") for module in modules)
    return {
        "code": _write(folder / "code.jsonl", code),
        "prose": _write(folder / "prose.jsonl", topics.values()),
    }


def _write(file: Path, texts: Iterable[str]) -> Path:
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return file
