"""What users have stored with each release, and the tests that it still opens."""

from itertools import islice

import numpy as np


def batches(loader, steps):
    """The next steps, as JSON."""
    return [{k: np.asarray(v).tolist() for k, v in b.items()} for b in islice(loader, steps)]
