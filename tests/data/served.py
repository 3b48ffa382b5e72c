"""All that a token dataset serves, as plain arrays."""

import numpy as np


def rows_of(dataset):
    return dataset.rows(np.arange(dataset.manifest.samples))


def tokens_of(dataset):
    return np.concatenate([np.asarray(view) for view in _slices(dataset, dataset.token_view)])


def mask_of(dataset):
    if not dataset.has_mask:
        return None

    def mask_view(file):
        mask = dataset.mask_view(file)
        return np.ones(len(dataset.token_view(file)), np.uint8) if mask is None else mask

    return np.concatenate(_slices(dataset, mask_view))


def _slices(dataset, view):
    spans = rows_of(dataset).segments[["file", "start", "length"]].tolist()
    return [view(file)[start : start + length] for file, start, length in spans]
