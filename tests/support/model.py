"""A plain, slow model of "once per epoch", which knows nothing of how the order is made."""


class Passes:
    """How often each item of one source has come. An item is a sample, or a token."""

    def __init__(self, items, max_epochs=None):
        self.times, self.excluded, self._most = dict.fromkeys(items, 0), set(), max_epochs

    @property
    def epoch(self):
        return min(self.times.values(), default=0)

    def append(self, items):
        """New items join the running epoch, or the last one of a source that has run out."""
        has_run_out = self._most is not None and self.epoch >= self._most
        self.times |= dict.fromkeys(set(items) - self.excluded, self.epoch - has_run_out)

    def exclude(self, items):
        self.excluded |= set(items)
        for item in items:
            self.times.pop(item, None)

    def serve(self, items):
        """Take in one step's items, whose order within the step is not promised."""
        for item in items:
            assert item not in self.excluded, f"{item} is excluded"
            self.times[item] += 1
        most = max(self.times.values(), default=0)
        assert most - self.epoch <= 1, "an item came again before all had come"
        assert self._most is None or most <= self._most, "an item came too often"
