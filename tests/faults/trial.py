"""One trial: faults strike while the trainer and the operator work, and then the books are checked.

The seed fixes the faults and the changes. How they interleave is up to the machine.
"""

import math
import random
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager

from tests.faults import promises
from tests.faults.changes import Operator
from tests.faults.cluster import PATIENCE, Cluster
from tests.faults.corpus import random_weights
from tests.faults.excuses import Excuses
from tests.faults.incidents import INCIDENTS, released_client
from tests.faults.outages import OUTAGES, kill_redis, pause_redis
from tests.faults.release import has_release
from tests.faults.trainer import Trainer

FAULTS = {fault.__name__: fault for fault in (*OUTAGES, *INCIDENTS)}
_STEPS_BETWEEN = 12


def faults_for(setup):
    """Name the faults that can be dealt. A released replica meets only those that it survives."""
    faults = (*OUTAGES, released_client) if setup.released_replica else FAULTS.values()
    mixes = setup.job == "fixed" and has_release()
    return [fault.__name__ for fault in faults if fault is not released_client or mixes]


def run_trial(folder, setup, kinds, count, seed, longest_outage=7.0, deadline=math.inf, tell=print):
    """Deal `count` faults of the named kinds. Raise BrokenPromise, or count what was survived."""
    with Cluster(folder, setup) as cluster:
        cluster.start(seed)
        trial = Trial(cluster, seed, longest_outage)
        cluster.callback(trial.trainer.close)
        with trial.acting(trial.trainer, stop=trial.trainer.kill):
            with trial.acting(trial.operator):
                dealt = trial.suffer([FAULTS[kind] for kind in kinds], count, deadline, tell)
            last = max((entry["step"] or 0 for entry in trial.settled_log()), default=0)
            trial.train_past(last, "where the last change lands")
        log, trainer = trial.check(), trial.trainer
    requests = {each.id: each.request for each in trainer.receipts + trial.operator.receipts}
    return Counter(
        (key for entry in log if entry["state"] == "scheduled" for key in requests[entry["id"]]),
        faults=dealt,
        changes=len(log),
        launches=trainer.launches,
        steps=len(trainer.trained),
        errors=trainer.errors,
        restores=cluster.restores,
    )


class Trial:
    """What a fault acts on. Faults strike from the main thread, and each actor has its own."""

    def __init__(self, cluster, seed, longest_outage):
        self.cluster, self.longest_outage, self.excuses = cluster, longest_outage, Excuses()
        self.trainer = Trainer(cluster, self.excuses, seed)
        self.operator = Operator(cluster, self.excuses, seed)
        self.rng, self._failures = random.Random(f"faults {seed}"), []

    @contextmanager
    def acting(self, actor, stop=lambda: None):
        """Keep an actor at work. The first failure of any actor ends the trial."""
        done = threading.Event()

        def act():
            try:
                while not (done.is_set() or self._failures):
                    actor.act()
            except Exception as failure:
                self._failures.append(failure)

        thread = threading.Thread(target=act, daemon=True)
        thread.start()
        try:
            yield
        except BaseException:
            done.set()
            stop()
            raise
        done.set()
        thread.join()
        self._raise_failure()

    def suffer(self, kinds, count, deadline, tell):
        """Deal faults from shuffled decks, so that every kind comes up. Outages may overlap."""
        decks = (self.rng.sample(kinds, len(kinds)) for _ in range(count))
        faults = [fault for deck in decks for fault in deck][:count]
        self.train_on()
        while faults and time.monotonic() < deadline:
            together = [faults.pop(0)]
            partner = next((fault for fault in faults if fault in OUTAGES), None)
            if _may_overlap(together[0], partner) and self.rng.random() < 0.5:
                faults.remove(partner)
                together.append(partner)
            seconds = self.longest_outage * self.rng.random() ** 3
            names, step = " and ".join(f.__name__ for f in together), len(self.trainer.trained)
            tell(f"{count - len(faults)}/{count} at step {step}: {names}, {seconds:.1f} s")
            self._strike(together, seconds)
        return count - len(faults)

    def check(self):
        """Check every promise, and return the log."""
        trained, log = self.trainer.trained, self.cluster.get("/changes")
        receipts = self.trainer.receipts + self.operator.receipts
        promises.check_durable_change(receipts, log)
        for replica in self.cluster.replicas:
            promises.check_deterministic(trained, self.cluster.replay(replica, len(trained)))
        requests = promises.requests_by_step(receipts, log)
        promises.check_atomic_change(trained, requests)
        promises.check_exact_mixture(trained, requests)
        promises.check_once_per_epoch(trained, requests, self.cluster.corpus)
        if self.cluster.setup.grouped and len(self.trainer.ranks) > 1:
            assert self.cluster.get("/export")["state"]["run"]["grouped"]
        return log

    def new_reweight(self):
        return {"weights": random_weights(self.rng), "note": self.operator.new_note()}

    def reweight(self, replica=None):
        """Make a change now, beside the operator's own."""
        self.operator.send(self.new_reweight(), replica)

    def relaunch(self):
        """Kill the ranks, and wait until their successors train."""
        launches = self.trainer.launches
        self.trainer.kill()
        self.wait(lambda: self.trainer.launches > launches, "Exact resume", "a launch")
        self.train_on()

    def settled_log(self):
        """Return the log once none of the changes that it has now waits for data."""
        ids = {entry["id"] for entry in self.cluster.get("/changes")}

        def settled():
            log = [entry for entry in self.cluster.get("/changes") if entry["id"] in ids]
            return all(entry["state"] != "preparing" for entry in log) and [log]

        return self.wait(settled, "Durable change", "every change's data", every=0.5)[0]

    def train_on(self):
        goal = self.trainer.steps_taken + _STEPS_BETWEEN
        self._train_until(lambda: self.trainer.steps_taken >= goal, "training to go on")

    def train_past(self, step, when):
        """Wait for a newly trained step beyond this one."""
        trainer, taken = self.trainer, self.trainer.steps_taken

        def is_past():
            return trainer.steps_taken > taken + 1 and len(trainer.trained) > step

        self._train_until(is_past, f"step {step}, {when}")

    def wait(self, condition, promise, what, every=0.05):
        """Return a condition's first true value, unless an actor fails first."""
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            self._raise_failure()
            if value := condition():
                return value
            time.sleep(every)
        raise promises.BrokenPromise(promise, f"waited {PATIENCE} s in vain for {what}.")

    def _train_until(self, condition, what):
        self.trainer.is_awaited = True
        self.wait(condition, "Lockstep", what)
        self.trainer.is_awaited = False

    def _strike(self, faults, seconds):
        if faults[0] in INCIDENTS:
            faults[0](self, seconds)
            return
        replicas = self.rng.sample(range(2), 2)
        with ExitStack() as cures:
            for fault in sorted(faults, key=OUTAGES.index):
                cures.enter_context(fault(self, replicas.pop()))
            time.sleep(seconds)
        self.train_on()

    def _raise_failure(self):
        if self._failures:
            raise self._failures[0]


def _may_overlap(*faults):
    return set(faults) <= set(OUTAGES) and not set(faults) <= {kill_redis, pause_redis}
