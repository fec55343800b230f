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


def test_a_file_that_cannot_be_written_fails_the_push(operator, nodes):
    for name in ("closed/sub/file", "in-the-way/out"):
        operator.write(name, "text")
    nodes[0].run(
        "cd /data/datasets; install -d -o trainer closed in-the-way; mkdir -p closed/sub in-the-way/out/x"
    )

    for name, cause in {
        "closed": "may not write to /data/datasets/closed/sub",
        "in-the-way": "could not make way",
    }.items():
        hosts = operator.hosts(f"push {name}", status=1)
        assert (hosts["node1"]["is_complete"], hosts["node2"]["is_complete"]) == (False, True)
        assert cause in hosts["node1"]["error"]["message"]
    nodes[0].run("rm -r /data/datasets/closed /data/datasets/in-the-way")


def test_it_writes_through_no_link_into_its_other_files_and_sees_the_least_change(operator, nodes):
    first = operator.write("versions/v1/file", "1")
    (latest := operator.folder / "versions/latest").symlink_to("v1")
    os.utime(first, (0, 1000.25))
    operator.run("push versions -l node1")
    first.write_text("2")
    os.utime(first, (0, 1000.75))
    operator.run("push versions -l node1")
    latest.unlink()
    operator.write("versions/latest/file", "newer")

    assert "latest is a link here" in operator.run("push versions -l node1", status=1).said
    assert nodes[0].run("cat /data/datasets/versions/v1/file").stdout == "2"
    assert "not a folder's path" in operator.run("push versions node1:sets", status=2).said


def test_room_is_counted_on_each_disk_and_once_for_files_that_are_replaced(operator, nodes):
    nodes[0].run("mkdir -m 777 /wide /narrow && mount -t tmpfs -o size=1m,mode=1777 none /narrow")
    nodes[0].run("ln -s /narrow /wide/données")
    files = [operator.write(f"two/données/deep/{number}", "x" * 200_000) for number in range(4)]
    operator.write("two/large", "x" * 2**21)
    operator.run("push two/ /wide -l node1")
    for path in files:
        os.utime(path, (0, 1000))
    assert operator.hosts("push two/ /wide -l node1")["node1"]["files"] == len(files)
    assert nodes[0].run("stat -c %Y /narrow/deep/*").stdout.split() == ["1000"] * len(files)

    operator.write("two/données/deep/more", "x" * 400_000)
    assert "are to come, and /wide/données has" in operator.run("push two/ /wide -l node1", status=1).said
