"""One trial: faults strike while the trainer and the operator work, and then the books are checked.

The seed fixes the faults and the changes. How they interleave is up to the machine.
"""

import random
import threading
import time
from contextlib import ExitStack, contextmanager

from tests.faults import promises
from tests.faults.actors import Operator, Trainer
from tests.faults.cluster import JOB, Cluster
from tests.support import wait_until
from tests.support.servers import replay

FAULTS = "kill server", "pause server", "kill redis", "pause redis", "kill rank"
_STEPS_BETWEEN = 40
_PATIENCE = 90


def run_trial(folder, faults, seed, longest_outage=7.0, tell=print):
    """Raise BrokenPromise, or return a line on what was survived."""
    with Cluster(folder) as cluster:
        cluster.start(seed)
        trial = _Trial(cluster, seed, longest_outage)
        cluster.callback(trial.trainer.kill)
        with trial.acting(trial.trainer):
            with trial.acting(trial.operator):
                trial.suffer(faults, tell)
            trial.train_past_all_changes()
        log, trainer = trial.check(), trial.trainer
    return (
        f"All promises held over {faults} faults, {len(log)} changes, "
        f"{trainer.launches} launches and {len(trainer.trained)} steps."
    )


class _Trial:
    def __init__(self, cluster, seed, longest_outage):
        self.trainer, self.operator = Trainer(cluster, seed), Operator(cluster, seed)
        self._cluster, self._rng = cluster, random.Random(f"faults {seed}")
        self._longest_outage, self._failures = longest_outage, []

    @contextmanager
    def acting(self, actor):
        """Keep an actor at work. The first failure of any actor ends the trial."""
        stop = threading.Event()

        def act():
            try:
                while not (stop.is_set() or self._failures):
                    actor.act()
            except Exception as failure:
                self._failures.append(failure)

        thread = threading.Thread(target=act)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
        self._raise_failure()

    def suffer(self, count, tell):
        """Deal faults from shuffled decks, so that every kind comes up; one or two at a time."""
        decks = (self._rng.sample(FAULTS, len(FAULTS)) for _ in range(count))
        faults, done = [fault for deck in decks for fault in deck][:count], 0
        self._train_on()
        while done < count:
            together = faults[done : done + self._rng.randint(1, 2)]
            if all(fault.endswith("redis") for fault in together):
                together = together[:1]
            seconds, done = self._longest_outage * self._rng.random() ** 3, done + len(together)
            step = len(self.trainer.trained)
            tell(f"{done}/{count} at step {step}: {' and '.join(together)} for {seconds:.1f} s")
            self._strike(together, seconds)
            self._train_on()

    def train_past_all_changes(self):
        def placed():
            time.sleep(0.1)
            return all(entry["state"] != "preparing" for entry in self._cluster.get("/changes"))

        self._await(placed, "Durable change", "every change to be given a step")
        last = max((entry["step"] or 0 for entry in self._cluster.get("/changes")), default=0)
        self._await(lambda: len(self.trainer.trained) > last, "Lockstep", f"step {last}")

    def check(self):
        """Check every promise, and return the log."""
        trained, log = self.trainer.trained, self._cluster.get("/changes")
        receipts = self.trainer.receipts + self.operator.receipts
        promises.check_durable_change(receipts, log)
        for replica in self._cluster.replicas:
            promises.check_deterministic(trained, replay(replica.address, JOB, len(trained)))
        promises.check_exact_mixture(trained, receipts, log)
        promises.check_once_per_epoch(trained)
        return log

    def _strike(self, faults, seconds):
        replicas = self._rng.sample(self._cluster.replicas, 2)
        with ExitStack() as cures:
            # Redis is struck last and so cured first, since a server needs it to start.
            for fault in sorted(faults, key=lambda fault: fault.endswith("redis")):
                verb, victim = fault.split()
                if victim == "rank":
                    ranks = self.trainer.ranks
                    ranks[int(self._rng.random() * len(ranks))].kill()
                    continue
                process = self._cluster.redis if victim == "redis" else replicas.pop()
                getattr(process, verb)()
                cures.callback(process.start if verb == "kill" else process.resume)
            time.sleep(seconds)

    def _train_on(self):
        goal = self.trainer.steps_taken + _STEPS_BETWEEN
        self._await(lambda: self.trainer.steps_taken >= goal, "Lockstep", "training to go on")

    def _await(self, condition, promise, what):
        try:
            wait_until(lambda: self._failures or condition(), what, _PATIENCE)
        except AssertionError as error:
            self._failures.append(promises.BrokenPromise(promise, error))
        self._raise_failure()

    def _raise_failure(self):
        if self._failures:
            raise self._failures[0]
