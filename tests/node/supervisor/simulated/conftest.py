import os

import pytest

from hostprep.node.supervisor import lifecycle, outage_guard, output
from hostprep.node.supervisor.rendezvous import MemberTable, OneNodeBackend
from hostprep.node.supervisor.spares import news
from tests.node.supervisor.simulated.clock import FakeClock, Timeline
from tests.node.supervisor.simulated.member import Member, MemoryBackend, Webhook, this
from tests.node.supervisor.simulated.pool import Cluster


@pytest.fixture
def timeline(monkeypatch):
    def write(text):
        this.member.output += text

    monkeypatch.setattr(output, "_write", write)
    for module in (lifecycle, outage_guard, news):
        monkeypatch.setattr(module, "Webhook", Webhook)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    return Timeline()


@pytest.fixture
def cluster(tmp_path, job, timeline):
    """Makes a job with spares, and starts it on all its hosts."""
    made = []

    def make(nodes=2, spares=1, **changes):
        made.append(Cluster(tmp_path, job, timeline, nodes, spares, changes))
        return made[0]

    yield make
    for host in made[0].hosts.values():
        host.crash()
    timeline.sleep(5)


@pytest.fixture
def members(tmp_path, job, timeline):
    """Makes a job's members, each from its commands. They run only while the test waits."""
    made = []

    def make(*commands, shared=False, **changes):
        names = list("abc"[: len(commands)])
        table = MemberTable(len(names), FakeClock(timeline))
        table.is_stopping = lambda: shared and made[0].stop.made
        for rank, name in enumerate(names):
            folders = {key: tmp_path / name / key for key in ("workdir", "output_dir", "state_dir")}
            for folder in folders.values():
                folder.mkdir(parents=True)
            settings = {key: str(folder) for key, folder in folders.items()} | changes
            spec = job(hosts=names, rank=0 if shared else rank, runtime=False, webhook="HOOK", **settings)
            role = "peer" if not shared else "follower" if rank else "controller"
            backend = MemoryBackend(table, names, rank, role) if shared or names[1:] else OneNodeBackend()
            made.append(Member(spec, commands[rank], backend, timeline))
        return made

    yield make
    for member in made:
        member.kill()


@pytest.fixture
def started(members):
    return lambda *commands, **changes: [member.start() for member in members(*commands, **changes)]


@pytest.fixture
def alone(started):
    """Starts a job with one node."""
    return lambda *commands, **changes: started(commands, **changes)[0]
