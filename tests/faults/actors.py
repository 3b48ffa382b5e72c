"""The trainer and the operator. Each acts over and over on a thread, and keeps its receipts."""

import json
import random
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx

from tests.faults.cluster import JOB, random_change
from tests.faults.promises import BrokenPromise, Receipt

_CHECKPOINT_EVERY = 20
_PATIENCE = 60


class Operator:
    """Sends changes to either replica, each under one key until it has been answered."""

    def __init__(self, cluster, seed):
        self.receipts = []
        self._cluster, self._rng = cluster, random.Random(f"operator {seed}")

    def act(self):
        request = random_change(self._rng, f"operator {len(self.receipts)}")
        self.receipts.append(self._send(request))
        if self._rng.random() < 0.2:
            self.receipts.append(self._send(request))
        time.sleep(self._rng.uniform(0, 0.4))

    def _send(self, request):
        headers, deadline = {"Idempotency-Key": request["note"]}, time.monotonic() + _PATIENCE
        while time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                # The timeout is short, so that a retry races the request that it repeats.
                answer = self._cluster.rest(
                    "POST", "/changes", json=request, headers=headers, timeout=0.5
                )
                if answer.is_success:
                    return Receipt(request, answer.json()["id"], answer.json()["step"])
                if answer.status_code != 503:
                    raise BrokenPromise("Durable change", f"{request} was answered {answer.text}")
            time.sleep(0.05)
        raise BrokenPromise("Durable change", f"{request} got no answer in {_PATIENCE} s.")


class _RankKilled(Exception):
    pass


class Trainer:
    """Ranks in lockstep: as after an all-reduce, none starts a step before all have had the last.

    When one is killed, all are launched again from a recent checkpoint. `trained` is the lineage
    that survives: the steps past that checkpoint are forgotten, as the model forgets them.
    """

    def __init__(self, cluster, seed):
        self.trained, self.receipts, self.ranks = [], [], []
        self.steps_taken = self.launches = 0
        self._cluster, self._seed, self._rng = cluster, seed, random.Random(f"trainer {seed}")
        self._checkpoints = []

    def act(self):
        try:
            if not self.ranks:
                self._launch(4)
            self._train()
        except _RankKilled:
            self._relaunch()

    def kill(self):
        for rank in self.ranks:
            rank.kill()
            rank.wait()
            rank.stdout.close()
            with suppress(BrokenPipeError):
                rank.stdin.close()

    def _launch(self, world_size):
        command = [sys.executable, "-m", "tests.faults.rank", self._cluster.address, JOB]
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        root = Path(__file__).parents[2]
        self.ranks = [
            subprocess.Popen([*command, str(rank), str(world_size)], cwd=root, **options)
            for rank in range(world_size)
        ]
        self.launches += 1

    def _relaunch(self):
        self.kill()
        for _ in range(min(self._rng.randint(0, 2), len(self._checkpoints) - 1)):
            self._checkpoints.pop()
        checkpoint = self._checkpoints[-1]
        del self.trained[checkpoint["step"] :]
        self._launch(self._rng.choice([1, 2, 3]) if len(self.ranks) == 4 else 4)
        with suppress(_RankKilled):  # The next step finds that out again.
            self._all("resume", checkpoint, "Exact resume")

    def _train(self):
        step = len(self.trained)
        # Seeded by the step, so that a resumed run makes the same calls.
        script = random.Random(f"step {step} of {self._seed}")
        if script.random() < 0.01:
            request = random_change(script, f"trainer {step}")
            for answer in self._all("change", request, "Atomic change"):
                if answer["step"] != step:
                    raise BrokenPromise("Atomic change", f"{request} was answered {answer}.")
                self.receipts.append(Receipt(request, **answer))
        answers = self._all("next", None, "Lockstep")
        if (steps := {answer["step"] for answer in answers}) != {step}:
            raise BrokenPromise("Lockstep", f"for step {step}, the ranks were given {steps}.")
        if any(answer["state"] != answers[0]["state"] for answer in answers):
            raise BrokenPromise("Atomic change", f"the ranks took step {step} under two logs.")
        self.trained.append([row for answer in answers for row in answer["rows"]])
        if step % _CHECKPOINT_EVERY == 0:
            self._checkpoints.append(answers[0]["state"])
        self.steps_taken += 1
        # Stalls let the lease shrink, and the bursts between them run into it.
        time.sleep(0.3 if script.random() < 0.02 else 0.001)

    def _all(self, verb, argument, promise):
        """Have every rank do one thing, and wait for them all."""
        for rank in self.ranks:
            with suppress(BrokenPipeError):
                print(json.dumps([verb, argument]), file=rank.stdin, flush=True)
        return [self._answer(rank, promise) for rank in self.ranks]

    def _answer(self, rank, promise):
        where = f"at step {len(self.trained)}, rank {self.ranks.index(rank)} of {len(self.ranks)}"
        if not (line := rank.stdout.readline()).endswith("\n"):
            if rank.wait() == -9:
                raise _RankKilled
            raise BrokenPromise(promise, f"{where} exited with status {rank.returncode}.")
        answer = json.loads(line)
        if error := answer.get("error"):
            if error == "StaleError":
                promise = "Atomic change"
            elif "store has lost changes" in answer["message"]:
                promise = "Durable change"
            raise BrokenPromise(promise, f"{where} raised {error}: {answer['message']}")
        return answer["result"]
