"""`push`, with the real rsync. All share two nodes."""

import hashlib
import os
import random
import signal

import pytest

from tests.e2e.operator import Operator
from tests.lab import Lab, wait_until

pytestmark = pytest.mark.lab

AWKWARD = [
    *("with space.txt", "-rf", "new\nline", "quo'te\"s", "$(touch x)`id`;*?[a]", "back\\slash", "host:file"),
    *("données/日本語.jsonl", "{{ jinja }}", ".hidden", os.fsdecode(b"latin-\xe9"), f"deep/{'n' * 250}"),
]
LARGE = 48 * 2**20


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    with Lab() as lab:
        nodes = [lab.container(name, preinstalled=True) for name in ("node1", "node2")]
        for node in nodes:
            node.run("useradd -m trainer && install -d -o trainer -g trainer /data/datasets")
        yield nodes


@pytest.fixture
def operator(nodes, tmp_path):
    operator = Operator(nodes[0].lab, tmp_path)
    operator.manage(*nodes)
    return operator


def contents(folder):
    files = (path for path in folder.rglob("*") if not path.is_dir())
    return {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def limit_rate(node, *change):
    node.lab.run(
        ["tc", "qdisc", *change[:1], "dev", f"cluster{node.number}", "root", *change[1:]], check=True
    )


@pytest.mark.parametrize("cut", ["link", pytest.param("ctrl-c", marks=pytest.mark.full)])
def test_a_push_of_awkward_names_is_cut_and_goes_on(operator, nodes, cut):
    name = f"my set:{cut} $x"
    for file in AWKWARD:
        operator.write(f"{name}/{file}", ascii(file))
    source, target = operator.folder / name, f"data/datasets/{name}"
    (source / "large.bin").write_bytes(random.Random(1).randbytes(LARGE))
    (source / "outside").symlink_to(operator.write("blob", "as in Hugging Face's cache"))
    limit_rate(nodes[1], "add", "tbf", "rate", "24mbit", "burst", "64k", "latency", "100ms")

    def has_a_part():
        return any(path.stat().st_size > LARGE / 6 for path in (nodes[1].root / target).glob(".large.bin.*"))

    with operator.start(f"push '{name}/'") as first:
        wait_until(has_a_part, 60, "a part of the large file")
        if cut == "link":  # so the node never hears that the sender has gone
            nodes[1].cut_link()
        first.send_signal(signal.SIGINT)
        assert "it goes on where it stopped" in first.communicate()[1]
    if cut == "link":
        nodes[1].run("for pid in $(pgrep -x rsync); do echo $pid; done | grep .")
        nodes[1].restore_link()
    limit_rate(nodes[1], "del")
    assert not (nodes[1].root / target / "large.bin").exists()

    again = operator.hosts(f"push '{name}'")

    assert 0 < again["node2"]["sent"] < LARGE * 0.9
    for node in nodes:
        assert contents(node.root / target) == contents(source)
        assert node.run("find /data/datasets ! -user trainer -o -name '.hostprep*'").stdout == ""
    assert {host["files"] for host in operator.hosts(f"push '{name}'").values()} == {0}


def test_it_deletes_nothing_and_takes_no_folder_over(operator, nodes):
    operator.write("set/a/one", "1")
    operator.run("push set/ /srv/new/place")
    nodes[0].run("echo mine > /srv/new/place/b; mkdir /srv/roots")
    assert nodes[0].run("stat -c %U /srv /srv/new /srv/new/place/a/one").stdout.split() == [
        "root",
        *["trainer"] * 2,
    ]

    operator.write("set/b/two", "2")
    hosts = operator.hosts("push set/ /srv/new/place", status=1)

    assert "push deletes nothing" in hosts["node1"]["error"]["message"]
    assert (hosts["node1"]["is_complete"], hosts["node2"]["is_complete"]) == (False, True)
    assert nodes[0].run("cat /srv/new/place/b /srv/new/place/a/one").stdout == "mine\n1"
    assert "trainer may not write to /srv/roots" in operator.run("push set/a/one /srv/roots -l node1", 1).said


def test_nothing_is_sent_if_a_host_has_no_room_or_its_volume_is_not_mounted(operator, nodes):
    nodes[1].run("mkdir /small && mount -t tmpfs -o size=1m,mode=1777 none /small")
    (operator.folder / "weights").write_bytes(bytes(2 * 2**20))

    said = operator.run("push weights /small", status=1).said

    assert "node2 failed: 2 MiB are to come, and /small has 1 MiB free" in said
    assert [node.run("ls -A /small").stdout for node in nodes] == ["", ""]
    nodes[1].run("umount /small; echo '/dev/nvme9n1 /small ext4 nofail' >> /etc/fstab")
    assert "/small is not mounted" in operator.run("push weights /small -l node2", status=1).said


def test_it_goes_once_to_a_folder_that_hosts_share(operator, nodes):
    """Two names for one machine see one folder, as two clients of a file server do."""
    with (operator.folder / "hosts.ini").open("a") as inventory:
        inventory.write(f"[more]\ntwin ansible_host={nodes[0].address}\n")
    operator.write("once/file", "text")

    hosts = operator.hosts("push once")

    assert hosts["node1"]["via"] == hosts["twin"]["via"] != hosts["node2"]["via"] == "node2"
    assert [host["is_complete"] for host in hosts.values()] == [True] * 3
    assert [node.run("ls -A /data/datasets/once").stdout for node in nodes] == ["file\n"] * 2
