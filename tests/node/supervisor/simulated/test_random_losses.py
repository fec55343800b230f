"""Seeded sequences of crashes, shutdowns, bad GPUs, partitions and returns."""

import itertools
import random

import pytest

from tests.node.supervisor.simulated.pool import GRACE, Links
from tests.node.supervisor.simulated.test_retries import SICK

_SHAPES = [(2, 1), (2, 1), (2, 2), (3, 1), (3, 2), (3, 2), (4, 3)]
_IN_CI, _IN_ALL = 20, 1000


def disturb(pool, chance):
    names, network = list(pool.hosts), pool.network
    host, pair = pool[chance.choice(names)], tuple(chance.sample(names, 2))
    side = chance.sample(names, chance.randrange(1, len(names)))
    down = [each for each in pool.hosts.values() if not each.is_up]

    def break_gpu():
        host.faults[:] = [SICK]
        host.kill_job()

    actions = [
        *(host.crash, host.crash, host.shut_down, break_gpu, host.faults.clear, network.heal, network.heal),
        *(chance.choice(down or [host]).boot for _ in range(3)),
        lambda: network.cut(side, set(names) - set(side)),
        lambda: network.cut(pair[:1], set(names) - {pair[0]}),
        lambda: network.cut(pair[:1], pair[1:]),
        lambda: network.lost_calls.add(pair),
        lambda: network.lost_answers.add(pair),
    ]
    chance.choice(actions)()


def could_go_on(pool):
    """Whether enough healthy hosts can reach each other. One that has lost its rank twice is not healthy."""
    up = [
        host
        for host in pool.hosts.values()
        if host.is_up and not host.faults and host.name not in pool.by_hand
    ]
    for group in itertools.combinations(up, pool.size):
        latest = max((host.assignment for host in group), key=lambda each: each.order)
        are_linked = all(pool.network.links(a.name, b.name) for a, b in itertools.combinations(group, 2))
        if are_linked and not any(latest.offences.get(host.name, 0) > 1 for host in group):
            return True
    return False


def goes_on(pool):
    """For longer than ranks may outlive a lost peer."""
    launches = sum(len(host.launches) for host in pool.hosts.values())
    if len(pool.ranks) < pool.size:
        return False
    pool.run_for(GRACE)
    return len(pool.ranks) == pool.size and launches == sum(len(it.launches) for it in pool.hosts.values())


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.full] * (seed >= _IN_CI)) for seed in range(_IN_ALL)]
)
def test_there_is_never_a_second_launch_and_the_job_goes_on_when_it_can(cluster, seed):
    chance = random.Random(seed)
    deadlines = {"replace": GRACE, "peer": chance.choice([10, 120, None])}
    pool = cluster(*chance.choice(_SHAPES), deadlines=deadlines, links=Links)
    for _ in range(chance.randint(3, 9)):
        pool.run_for(chance.choice([chance.uniform(0, 6), chance.uniform(0.5, 1.6) * GRACE]))
        disturb(pool, chance)

    pool.run_for(10)
    pool.until(lambda: not could_go_on(pool) or goes_on(pool))
    pool.network.heal()
    for host in pool.hosts.values():
        host.faults.clear()
        host.boot()
    pool.until(lambda: goes_on(pool))
    assert len({tuple(host.spec.hosts) for host in pool.hosts.values()}) == 1
