"""Checking that a class has one number throughout a job, where Datasets say what numbers mean."""

from typing import Any

from feedline_server.errors import Invalid


class ClassNames:
    """What the job's `classes`, and the ClassLabel features of its Datasets so far, have named."""

    def __init__(self, classes: Any) -> None:
        is_named = isinstance(classes, list | tuple) and all(isinstance(c, str) for c in classes)
        self._labels: dict[str, object] = {}
        """By source, the column that is its `label`."""
        self._known: dict[str | None, list[str]] = {None: list(classes)} if is_named else {}
        """By column. The labels of all sources count as the one column None."""

    def note_label(self, source: str, column: object) -> None:
        """Note which column a source trains on as its `label`, if any."""
        self._labels[source] = column

    def check(self, source: str, data: Any) -> None:
        """Refuse a Dataset in which a number stands for another class than it does in the job."""
        features = getattr(data, "features", None)
        for column, feature in features.items() if isinstance(features, dict) else ():
            if (names := getattr(getattr(feature, "feature", feature), "names", None)) is None:
                continue
            key = None if column == self._labels.get(source) else column
            known = self._known.get(key, [])
            if any(own != other for own, other in zip(names, known, strict=False)):
                raise Invalid(
                    f"the numbers in {column!r} stand for {names!r:.200}, but elsewhere in the job "
                    f"for {known!r:.200}. Give `classes` in this order, or renumber the Dataset "
                    "with its `align_labels_with_mapping`."
                )
            self._known[key] = max(known, list(names), key=len)
