from collections import Counter

import numpy as np
import pytest

from feedline_server.data.packing import segments
from feedline_server.data.packing.segments import DOCUMENT, UNSTATED, PackingConfig, arrange, cut
from feedline_server.spec.modes import MODES


def form(lengths, shape, mask=None):
    """Each sample as a list of (start, length, labelled), and what was skipped."""
    documents = np.zeros(len(lengths), DOCUMENT)
    documents["start"], documents["length"] = np.cumsum(lengths) - lengths, lengths
    documents["labelled"] = documents["truncated"] = UNSTATED
    skipped, mask_of = Counter(), None if mask is None else lambda _: mask
    kept = np.concatenate(list(cut(np.array_split(documents, 3), shape, mask_of, skipped)))
    samples = []
    for _, numbers, firsts in arrange(kept, shape):
        spans = kept[["start", "length", "labelled"]][numbers]
        rest, *opened = (part.tolist() for part in np.split(spans, firsts))
        if rest:
            samples[-1] += rest
        samples += opened
    return samples, +skipped


@pytest.mark.parametrize("mode", ["pack", "pad", "binpack", "bucket"])
@pytest.mark.parametrize("seed", range(5))
def test_no_token_is_lost_between_blocks(monkeypatch, mode, seed):
    lengths = np.random.default_rng(seed).integers(1, 40, 50)
    shape = PackingConfig(
        MODES[mode], (3, 8) if mode == "bucket" else (8,), None if mode == "pack" else "split"
    )
    whole, _ = form(lengths, shape)
    monkeypatch.setattr(segments, "BLOCK", 3)
    samples, _ = form(lengths, shape)
    served = [start + k for sample in samples for start, n, _ in sample for k in range(n)]
    assert sorted(served) == list(range(lengths.sum()))
    assert mode == "binpack" or samples == whole


@pytest.mark.parametrize(
    ("overlong", "expected", "skipped"),
    [
        ("truncate", [(0, 3, 2), (9, 4, 1)], {"truncated": 1, "unlabelled": 1}),
        ("drop", [(0, 3, 2)], {"overlong": 2}),
        ("split", [(0, 3, 2), (7, 2, 1), (9, 4, 1)], {"unlabelled_piece": 2}),
    ],
)
def test_what_has_no_label_is_counted_and_not_served(overlong, expected, skipped):
    mask = np.array([1, 1, 1, *[0, 0, 0, 0, 1, 1], *[0, 0, 0, 1, 1]], np.uint8)
    samples, counted = form([3, 6, 5], PackingConfig(MODES["pad"], (4,), overlong), mask)
    assert (samples, counted) == ([[piece] for piece in expected], skipped)
