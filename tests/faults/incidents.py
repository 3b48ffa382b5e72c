"""Faults that have a course and checks of their own. Each strikes alone, and ends when cured."""

import resource
import shutil
import time
from contextlib import ExitStack, contextmanager, suppress

import psutil

from tests.faults import excuses
from tests.faults.outages import kill_server, pause_server, paused
from tests.faults.promises import DISK_FULL, BrokenPromise


def partition(trial, seconds):
    """One replica cannot reach the store. Training must go on at the other."""
    cluster, cut = trial.cluster, trial.rng.randrange(2)
    cluster.proxy.cut(cut)
    try:
        time.sleep(seconds)
        horizon = cluster.get("", cluster.replicas[1 - cut])["horizon"]
        trial.train_past(horizon, "while one replica is cut off from the store")
    finally:
        cluster.proxy.heal()


def pause_rank_in_launch(trial, seconds):
    """The others arrive late in rank 0's pause, which may outlast keep-alives and its place."""
    is_long = trial.rng.random() < 0.3

    @contextmanager
    def interlude():
        process = trial.trainer.ranks[0].process
        process.suspend()
        time.sleep(3.2 * trial.longest_outage if is_long else seconds)
        yield
        time.sleep(trial.longest_outage / 7)
        process.resume()

    _launch_around(trial, interlude)


def pause_servers_in_launch(trial, seconds):
    """Both are frozen or gone, mostly for longer than a reader holds its run."""
    outage = trial.rng.choice([pause_server, kill_server])

    @contextmanager
    def interlude():
        with outage(trial, 0), outage(trial, 1):
            time.sleep(trial.longest_outage - seconds)
            yield

    _launch_around(trial, interlude)


def released_client(trial, _):
    """Half the ranks are of the last release, through all the faults until the next launch."""
    trial.trainer.mix_releases = True
    trial.relaunch()
    trial.trainer.mix_releases = False


def full_disk(trial, seconds):
    """New data fails and says why, other changes go on, and the mirror catches up afterwards."""
    cluster, operator = trial.cluster, trial.operator
    swap = {"sources": {"b": cluster.corpus.source("z-")}}
    trial.excuses.allowed = excuses.ON_A_FULL_DISK
    _limit_file_size(cluster, 0)
    receipt = operator.send(swap | {"note": operator.new_note()})
    trial.reweight()
    time.sleep(seconds)
    (entry,) = (entry for entry in trial.settled_log() if entry["id"] == receipt.id)
    if DISK_FULL not in (entry["error"] or ""):
        raise BrokenPromise("Nothing dropped silently", f"on a full disk, new data gave {entry}.")
    _limit_file_size(cluster, resource.RLIM_INFINITY)
    trial.reweight()
    events = set(range(len(cluster.get("/export")["journal"])))
    trial.wait(lambda: events <= cluster.mirrored_events(), "Durable change", "a whole mirror")
    trial.train_on()
    trial.excuses.allowed = ()


def lost_writes(trial, seconds):
    """Redis restarts without the end of its append-only file, as after a power cut."""
    redis = trial.cluster.redis
    with _losing_writes(trial) as write_on:
        sizes = {path: path.stat().st_size for path in redis.folder.rglob("*.aof")}
        write_on(seconds / 2)
        redis.kill()
        for path, size in sizes.items():
            with path.open("r+b") as file:
                file.truncate(size)
        redis.start()


def old_snapshot(trial, seconds):
    """Everything stops, and Redis starts from a backup. Only the mirror knows better."""
    cluster, redis = trial.cluster, trial.cluster.redis
    backup = cluster.folder / "backup"
    with _losing_writes(trial) as write_on:
        with paused(redis):
            shutil.copytree(redis.folder, backup)
        trial.train_on()
        write_on(seconds)
        trial.trainer.kill()
        for process in *cluster.replicas, redis:
            process.kill()
        shutil.rmtree(redis.folder)
        backup.rename(redis.folder)
        for process in redis, *cluster.replicas:
            process.start()


def failover(trial, seconds):
    """A Redis replica that may have fallen behind takes the place of its primary."""
    cluster, primary = trial.cluster, trial.cluster.redis
    standby = cluster.start_redis(f"redis-after-{primary.port}")
    standby.command("REPLICAOF", "127.0.0.1", primary.port)

    def is_in_step():
        info = standby.command("INFO")
        rewrites = info["aof_rewrite_in_progress"] or info["aof_rewrite_scheduled"]
        return info["master_link_status"] == "up" and not rewrites

    trial.wait(is_in_step, "Durable change", "Redis to replicate")
    with _losing_writes(trial) as write_on:
        standby.command("REPLICAOF", "NO", "ONE")
        write_on(seconds / 2)
        primary.kill()
        cluster.redis, cluster.proxy.target = standby, standby.port
    shutil.rmtree(primary.folder)


@contextmanager
def _losing_writes(trial):
    """Around a fault that makes the store go back. It yields a way to write what will be lost.

    Half the time the operator is kept back, so that only leases and progress are likely to be lost.
    Either the job goes on with its cursor, or every replica stops it until it is restored.
    """
    cluster, trainer, with_changes = trial.cluster, trial.trainer, trial.rng.random() < 0.5
    before = []

    def write_on(seconds):
        cursor = min(cluster.get("", replica)["cursor"] for replica in cluster.replicas)
        time.sleep(seconds)
        before.extend((cursor, cluster.get("")["horizon"]))
        if with_changes:
            trial.reweight(cluster.replicas[0])

    trainer.may_launch.clear()
    trial.excuses.allowed = excuses.AFTER_LOST_WRITES
    with ExitStack() as stack:
        if not with_changes:
            stack.enter_context(trial.operator.turn)
        yield write_on
    # The other replica may not have seen the lost change, and must not give its place to this one.
    rival = trial.new_reweight()
    trial.operator.offer(rival, cluster.replicas[1], timeout=60)
    _restore_if_told_to(trial)
    trial.operator.send(rival)
    cursor, horizon = before
    for replica in cluster.replicas:
        status = cluster.get("", replica)
        if status["cursor"] < cursor:
            raise BrokenPromise(
                "Exact resume", f"the cursor fell from {cursor} to {status['cursor']}."
            )
        horizon = max(horizon, status["horizon"])
    trainer.may_launch.set()
    trial.train_past(horizon, "after the store lost writes")
    trial.excuses.allowed = ()


def _restore_if_told_to(trial):
    cluster = trial.cluster
    answers = (cluster.ask("", replica) for replica in cluster.replicas)
    if (refusal := next((answer for answer in answers if answer.is_error), None)) is None:
        return
    if excuses.LOST_CHANGES not in refusal.text:
        raise BrokenPromise("Durable change", f"lost writes were reported as {refusal.text}")
    if any(cluster.ask("", replica).is_success for replica in cluster.replicas):
        raise BrokenPromise("Atomic change", "one replica has stopped the job, and one goes on.")
    trial.excuses.allowed += excuses.AFTER_RESTORE
    printed = cluster.restore(refusal.text)
    if any(cluster.ask("", replica).is_error for replica in cluster.replicas):
        raise BrokenPromise("Durable change", f"the restore did not help. It printed: {printed}")


def _launch_around(trial, interlude):
    """Launch anew with an interlude after rank 0 has joined. The ranks must form one run."""
    before = trial.cluster.get("/export")["state"]["generation"]
    trial.trainer.interlude = interlude
    trial.relaunch()
    if (runs := trial.cluster.get("/export")["state"]["generation"] - before) > 1:
        raise BrokenPromise("Lockstep", f"one launch opened {runs} runs.")


def _limit_file_size(cluster, size):
    """Make every write to a file fail in the replicas and their workers, or let it succeed."""
    limits = size, resource.RLIM_INFINITY
    for replica in cluster.replicas:
        replica.process.rlimit(resource.RLIMIT_FSIZE, limits)
        for worker in replica.process.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                worker.rlimit(resource.RLIMIT_FSIZE, limits)


INCIDENTS = (
    *(partition, pause_rank_in_launch, pause_servers_in_launch, released_client),
    *(full_disk, lost_writes, old_snapshot, failover),
)
