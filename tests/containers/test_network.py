"""Faults of the network between two ranks, two replicas and Redis, each in its own container."""

import ipaddress
import json
import re
import time
from contextlib import contextmanager

import pytest

from tests.containers.stack import Stack, docker, inspect, run
from tests.support import wait_until

LONGEST_STALL = 10
"""Seconds, while one healthy replica and the store can be reached."""
OUTAGE = 8
"""Seconds. It outlasts a lease, a keep-alive and the time for which a silent reader holds a run."""
STEPS = 80
"""Twice what a rank may have in its buffer: to get that far, it must be served."""


def addresses(container):
    networks = inspect(container)["NetworkSettings"]["Networks"]
    return {name: network["IPAddress"] for name, network in networks.items()}


def inside(container, *command, **options):
    """Run a program of the host in a container's network namespace."""
    pid = inspect(container)["State"]["Pid"]
    return run("nsenter", f"--target={pid}", "--net", *command, **options).stdout


@contextmanager
def dropping(container, *others):
    """Drop all packets between one container and some others."""
    peers = ", ".join(address for other in others for address in addresses(other).values())
    rules = f"""table ip fault {{
        chain from {{ type filter hook input priority 0; ip saddr {{ {peers} }} drop; }}
    }}"""
    # Each end drops what arrives. A sender would be told of a packet that its own rules drop.
    ours = ", ".join(addresses(container).values())
    inside(container, "nft", "-f", "-", input=rules)
    for other in others:
        inside(other, "nft", "-f", "-", input=rules.replace(peers, ours))
    try:
        yield
    finally:
        for each in (container, *others):
            inside(each, "nft", "delete table ip fault")


@contextmanager
def paused(container):
    docker("pause", container)
    try:
        yield
    finally:
        docker("unpause", container)


def move(container):
    """Give a running container a new address in each network, under the same names."""
    for name, network in inspect(container)["NetworkSettings"]["Networks"].items():
        aliases = [f"--alias={alias}" for alias in network["Aliases"] or ()]
        address = ipaddress.ip_address(network["IPAddress"]) + 20
        docker("network", "disconnect", name, container)
        docker("network", "connect", f"--ip={address}", *aliases, name, container)
        assert addresses(container)[name] == str(address)


def free_subnets(stack):
    """Have Docker choose two. Only a network that names its subnet lets one choose an address."""
    names = [f"{stack.project}-probe-{number}" for number in range(2)]
    try:
        found = [inspect(docker("network", "create", "--internal", name)) for name in names]
    finally:
        docker("network", "rm", *names, check=False)
    return [network["IPAM"]["Config"][0]["Subnet"] for network in found]


class Run:
    """Two ranks that train on two replicas."""

    def __init__(self, stack):
        self.stack, self.changes = stack, []
        self.redis = stack.container("redis")
        self.replicas = [stack.container("server"), stack.container("replica")]
        self.ranks = stack.ranks(2)
        self.train()

    def train(self):
        """Return when each rank has taken more steps than it can have been sent so far."""
        for rank, step in [(rank, rank.step()) for rank in self.ranks]:
            rank.train_past(step + STEPS)

    def replica_of(self, rank):
        def connected():
            sockets = inside(rank.container, "ss", "-Htn", "state", "established")
            peers = re.findall(r"([\d.]+)\]?:7470", sockets)
            found = [each for each in self.replicas if self.stack.address(each) in peers]
            return len(found) == 1 and found[0]

        return wait_until(connected, "the rank to have one replica")

    def reweight(self, avoiding=None):
        replica = next(each for each in self.replicas if each != avoiding)
        weights = {"code": 1, "prose": len(self.changes) + 1}
        pairs = [f"{name}={weight}" for name, weight in weights.items()]
        answer = docker("exec", replica, "feedline", "weights", "sample", *pairs, "--json")
        self.changes.append({"step": json.loads(answer)["step"], "weights": weights})

    @contextmanager
    def stalling_at_most(self, seconds, fault):
        """Hold the waits during a fault, and until the ranks have trained on, to a limit."""
        firsts = [rank.step() + 1 for rank in self.ranks]
        yield
        self.train()
        records = [rank.record()[first:] for rank, first in zip(self.ranks, firsts, strict=True)]
        longest = max(entry["waited"] for record in records for entry in record)
        print(f"\nThe longest stall with {fault}: {longest:.1f} s")
        assert longest <= seconds


@pytest.fixture(scope="module")
def training(tmp_path_factory, images):
    stack = Stack(tmp_path_factory.mktemp("network"), images)
    for name, subnet in zip(("default", "store"), free_subnets(stack), strict=True):
        stack.networks[name] = {"internal": True, "ipam": {"config": [{"subnet": subnet}]}}
    try:
        stack.up("server replica")
        yield Run(stack)
    finally:
        stack.close()


def test_packets_are_dropped_between_a_rank_and_its_replica(training):
    rank = training.ranks[0]
    replica = training.replica_of(rank)
    with (
        training.stalling_at_most(LONGEST_STALL, "a rank cut off from its replica"),
        dropping(rank.container, replica),
    ):
        training.reweight()
        training.train()


def test_packets_are_dropped_between_a_replica_and_redis(training):
    replica = training.replica_of(training.ranks[0])
    with (
        training.stalling_at_most(LONGEST_STALL, "a replica cut off from Redis"),
        dropping(replica, training.redis),
    ):
        training.reweight(avoiding=replica)
        training.train()


def test_packets_are_dropped_between_those_that_never_talk(training):
    first, second = (rank.container for rank in training.ranks)
    with (
        training.stalling_at_most(LONGEST_STALL, "ranks, and replicas, cut off from each other"),
        dropping(first, second, training.redis),
        dropping(*training.replicas),
    ):
        training.reweight()
        training.train()


def test_a_replica_is_paused(training):
    replica = training.replica_of(training.ranks[0])
    with training.stalling_at_most(LONGEST_STALL, "a paused replica"), paused(replica):
        training.reweight(avoiding=replica)
        training.train()


def test_a_rank_is_paused(training):
    with training.stalling_at_most(OUTAGE + LONGEST_STALL, f"a rank paused for {OUTAGE} s"):
        with paused(training.ranks[0].container):
            time.sleep(OUTAGE)
        training.reweight()


def test_redis_is_paused(training):
    with training.stalling_at_most(OUTAGE + LONGEST_STALL, f"Redis paused for {OUTAGE} s"):
        with paused(training.redis):
            time.sleep(OUTAGE)
        training.reweight()


@pytest.mark.parametrize("which", ["rank", "replica", "Redis"])
def test_a_container_gets_a_new_address(training, which):
    rank = training.ranks[0]
    known = {"rank": rank.container, "replica": training.replica_of(rank), "Redis": training.redis}
    with training.stalling_at_most(LONGEST_STALL, f"a new address for one {which}"):
        move(known[which])
        training.train()
        training.reweight()


def test_every_row_equals_the_replay(training):
    training.reweight()
    for rank in training.ranks:
        rank.train_past(training.changes[-1]["step"])
    training.stack.check_replay(training.ranks, training.changes)
