"""The operator, who sends changes over and over on a thread and keeps the receipts."""

import itertools
import random
import threading
import time
from contextlib import suppress

import httpx

from tests.faults.cluster import PATIENCE
from tests.faults.promises import BrokenPromise, Receipt


class Operator:
    """Sends changes to either replica, each under one key until it has been answered."""

    def __init__(self, cluster, excuses, seed):
        self.receipts = []
        self.turn = threading.Lock()
        """Whoever holds it keeps the operator's own changes back."""
        self._cluster, self._excuses = cluster, excuses
        self._rng, self._numbers = random.Random(f"operator {seed}"), itertools.count()

    def act(self):
        number = next(self._numbers)
        request = self._cluster.random_change(self._rng, 2 * number, f"operator {number}")
        with self.turn:
            self.send(request)
            if self._rng.random() < 0.2:
                self.send(request)
        time.sleep(self._rng.uniform(0.01, 2.5))

    def new_note(self):
        return f"operator {next(self._numbers)}"

    def send(self, request, replica=None):
        """Return the receipt."""
        deadline = time.monotonic() + PATIENCE
        timeout = 0.5  # Short at first, so that a retry races the request that it repeats.
        while time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if receipt := self.offer(request, replica, timeout):
                    return receipt
            timeout = min(timeout * 1.3, 10)
            time.sleep(0.2)
        raise BrokenPromise("Durable change", f"{request} got no answer in {PATIENCE} s.")

    def offer(self, request, replica, timeout):
        """Send a change once. Return the receipt, or None if it is refused for a good reason."""
        options = {"json": request, "headers": {"Idempotency-Key": request["note"]}}
        answer = self._cluster.rest("POST", "/changes", replica, timeout=timeout, **options)
        if answer.is_success:
            self.receipts.append(
                receipt := Receipt(request, *map(answer.json().get, ("id", "step")))
            )
            return receipt
        error = {404: "NotFoundError", 409: "ConflictError"}.get(answer.status_code)
        if answer.status_code != 503 and not self._excuses.cover(error, answer.text):
            raise BrokenPromise("Durable change", f"{request} was answered {answer.text}")
        return None
