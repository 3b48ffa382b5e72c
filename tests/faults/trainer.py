"""The trainer, which takes steps and makes changes over and over on a thread."""

import json
import random
import socket
import threading
import time
from contextlib import nullcontext, suppress

from tests.faults.cluster import JOB
from tests.faults.excuses import LOST_CHANGES
from tests.faults.promises import BrokenPromise, Receipt

_CHECKPOINT_EVERY = 10


class _Stopped(Exception):
    """A rank was killed, or raised an error that the present fault excuses."""


class _Rank:
    """One process of `tests.faults.rank`."""

    def __init__(self, cluster, forks, rank, world_size, way):
        self._socket, theirs = socket.socketpair()
        self._answers, self.was_killed = self._socket.makefile(), False
        arguments = cluster.address, JOB, rank, world_size, way
        with theirs, (cluster.folder / "ranks.log").open("ab") as log:
            self.process = forks.run("tests.faults.rank", arguments, ".", theirs, theirs, log)

    def tell(self, verb, argument):
        with suppress(ConnectionError):
            self._socket.sendall(f"{json.dumps([verb, argument])}\n".encode())

    def answer(self):
        """Return None if it has ended."""
        with suppress(ConnectionError):
            if (line := self._answers.readline()).endswith("\n"):
                return json.loads(line)
        return None

    def kill(self):
        self.was_killed = True
        self.process.kill()

    def close(self):
        self.kill()
        self._answers.close()
        self._socket.close()


class Trainer:
    """Ranks in lockstep: as after an all-reduce, none starts a step before all have had the last.

    When one is killed or raises, all are launched again from a recent checkpoint. `trained` is the
    lineage that survives: the steps past that checkpoint are forgotten, as the model forgets them.
    """

    def __init__(self, cluster, excuses, seed):
        self.trained, self.receipts, self.ranks = [], [], []
        self.steps_taken = self.launches = self.errors = 0
        self.is_awaited = False
        """Whether the trial waits for steps. Otherwise they are slow, to save CPU time."""
        self.may_launch = threading.Event()
        self.may_launch.set()
        self.mix_releases = False
        """Whether every other rank of a launch is a client of the last release."""
        self.interlude = None
        """A context for the next launch: entered when rank 0 has joined, left as the others try."""
        self._cluster, self._excuses, self._seed = cluster, excuses, seed
        self._rng, self._checkpoints = random.Random(f"trainer {seed}"), []
        self._world_size, self._interlude = 0, None

    def act(self):
        try:
            if self.ranks:
                self._train()
            elif self.may_launch.wait(0.1):
                self._launch()
        except _Stopped:
            self.close()

    def kill(self):
        """Kill the ranks. Any thread may."""
        for rank in self.ranks:
            rank.kill()

    def close(self):
        ranks, self.ranks = self.ranks, []
        for rank in ranks:
            rank.close()

    def _launch(self):
        self._interlude, self.interlude = self.interlude, None
        is_smaller = self._world_size == 4 and not (self._interlude or self.mix_releases)
        size = self._world_size = self._rng.choice([1, 2, 3]) if is_smaller else 4
        self.launches += 1
        self.ranks = [self._start(rank, size) for rank in range(size)]
        if self._checkpoints:
            self._drop_checkpoints(self._rng.randint(0, 2))
            del self.trained[self._checkpoints[-1]["step"] :]
            self._ask(self.ranks, "resume", self._checkpoints[-1], "Exact resume")

    def _start(self, rank, size):
        """Two of four ranks read the cache themselves, and the others are sent their batches."""
        cluster = self._cluster
        if self.mix_releases and rank % 2:
            return _Rank(cluster, cluster.released, rank, size, "default")
        way = "sent" if (self._seed + self.launches + rank // 2) % 2 else "default"
        return _Rank(cluster, cluster.current, rank, size, way)

    def _drop_checkpoints(self, count):
        del self._checkpoints[max(1, len(self._checkpoints) - count) :]

    def _train(self):
        step = len(self.trained)
        # Seeded by the step, so that a resumed run makes the same calls.
        script = random.Random(f"step {step} of {self._seed}")
        if script.random() < (0.01 if self._cluster.setup.job == "fixed" else 0.03):
            request = self._cluster.random_change(script, 2 * step + 1, f"trainer {step}")
            for answer in self._all("change", request, "Atomic change"):
                if answer["step"] != step:
                    raise BrokenPromise("Atomic change", f"{request} was answered {answer}.")
                self.receipts.append(Receipt(request, **answer))
        answers = self._all("next", None, "Lockstep")
        if (steps := {answer["step"] for answer in answers}) != {step}:
            raise BrokenPromise("Lockstep", f"for step {step}, the ranks were given {steps}.")
        if any(answer["state"] != answers[0]["state"] for answer in answers):
            if self._excuses.writes_were_lost:  # The error may come as late as this.
                self._all("close", None, "Atomic change")
            raise BrokenPromise("Atomic change", f"the ranks took step {step} under two logs.")
        self.trained.append([row for answer in answers for row in answer["rows"]])
        if step % _CHECKPOINT_EVERY == 0:
            self._checkpoints.append(answers[0]["state"])
        self.steps_taken += 1
        # Stalls let the lease shrink, and the bursts between them run into it.
        longest = 0.04 if self.is_awaited else 0.25
        time.sleep(0.3 if script.random() < 0.02 else script.uniform(0, longest))

    def _all(self, verb, argument, promise):
        """Have every rank do one thing, and wait for them all."""
        interlude, self._interlude = self._interlude, None
        if interlude is None:
            return self._ask(self.ranks, verb, argument, promise)
        first = self._ask(self.ranks[:1], verb, argument, promise)
        return first + self._ask(self.ranks[1:], verb, argument, promise, interlude)

    def _ask(self, ranks, verb, argument, promise, meanwhile=nullcontext):
        with meanwhile():
            for rank in ranks:
                rank.tell(verb, argument)
        return [self._result(rank, promise) for rank in ranks]

    def _result(self, rank, promise):
        where = f"at step {len(self.trained)}, rank {self.ranks.index(rank)} of {len(self.ranks)}"
        if (answer := rank.answer()) is None:
            if rank.was_killed:
                raise _Stopped
            raise BrokenPromise(promise, f"{where} exited. See ranks.log.")
        if (error := answer.get("error")) is None:
            return answer["result"]
        if self._excuses.cover(error, answer["message"]):
            self.errors += 1
            if error == "StaleError":
                self._drop_checkpoints(1)
            raise _Stopped
        if error == "StaleError":
            promise = "Atomic change"
        elif LOST_CHANGES in answer["message"]:
            promise = "Durable change"
        raise BrokenPromise(promise, f"{where} raised {error}: {answer['message']}")
