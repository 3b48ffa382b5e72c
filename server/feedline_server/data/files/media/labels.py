"""Labels from the names of folders, and the layouts in which those are likely to be wrong."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator

from feedline_server.errors import DataError

_SPLIT = re.compile(
    r"(?P<before>(.*[-_ ])?)(train(ing)?|test(ing)?|val(id(ation)?)?|dev|eval)([-_]?(set|\d+))?"
    r"(?P<after>([-_ ].*)?)",
    re.IGNORECASE,
)
_OWN_LABELS = "If that is wrong, give the labels in a metadata.csv with a column `file_name`."


def composed(name: str) -> str:
    """macOS may store an accent apart from its letter, and nobody types it so."""
    return unicodedata.normalize("NFC", name)


def label_of(folder: str) -> str:
    return composed(posixpath.basename(posixpath.normpath(folder)))


def refuse_splits(root: str, folders: Iterable[str]) -> None:
    """Raise if folders such as train and test lie side by side, since all would be trained on."""
    splits: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for folder in sorted(folders):
        parts = folder.removeprefix(root).split("/")
        for depth, part in enumerate(parts):
            # Alike but for that word, since bullet_train and test_tube are classes.
            if match := _SPLIT.fullmatch(part):
                splits[root + "/".join(parts[:depth]), match["before"], match["after"]].add(part)
    for (parent, *_), names in splits.items():
        if len(names) > 1:
            raise DataError(
                f"{parent} holds the splits {', '.join(sorted(names))}, which would be read as "
                "one. Name the folder to train on with `path`, and another with `eval_path`. To "
                "take several, list them in `path`."
            )


def label_warnings(folders: Iterable[str]) -> Iterator[str]:
    """`folders` are those that hold a file."""
    known = sorted(folders)
    by_label: dict[str, list[str]] = defaultdict(list)
    for folder in known:
        by_label[label_of(folder)].append(folder)
    for label, alike in by_label.items():
        if len({_without_splits(folder) for folder in alike}) > 1:
            yield (
                f"The files in {alike[0]} and in {alike[1]} have the same `label`, {label!r}, "
                f"the name of their folder. {_OWN_LABELS}"
            )
            break
    if known and all(map(_is_split, by_label)):
        yield (
            f"The files in {known[0]} are in no folder of a class, so their `label` is "
            f"{label_of(known[0])!r}. {_OWN_LABELS}"
        )
    top, deepest = (pick(known, key=_depth, default="") for pick in (min, max))
    if _depth(top) < _depth(deepest):
        yield (
            f"Files lie at several depths, and each one's `label` is the name of its own folder: "
            f"{label_of(top)!r} in {top}, and {label_of(deepest)!r} in {deepest}. {_OWN_LABELS}"
        )


def spelling_warnings(classes: Iterable[str]) -> Iterator[str]:
    """Tell of the first two classes that differ only in capitals, or in the space around them."""
    first: dict[str, str] = {}
    for name in classes:
        if (other := first.setdefault(name.strip().casefold(), name)) != name:
            yield f"The labels {other!r} and {name!r} are two classes. For one, spell them alike."
            return


def _is_split(name: str) -> bool:
    return bool((match := _SPLIT.fullmatch(name)) and not match["before"])


def _depth(folder: str) -> int:
    return folder.count("/")


def _without_splits(folder: str) -> tuple[str, ...]:
    return tuple(composed(part) for part in folder.split("/") if not _SPLIT.fullmatch(part))
