"""Runs that are cut short, collide, or meet a hostile folder."""

import os
import signal

import pytest

from tests.e2e.operator import Operator, names
from tests.lab import wait_until
from tests.lab.node import generate_key

pytestmark = pytest.mark.lab

QUICK = "apply --only packages,training"


def stall_apt(node):
    """Holds the next apt run at its start, until the returned function is called."""
    hook = 'DPkg::Pre-Invoke {"touch /run/stalled; while [ -e /run/stall ]; do sleep 0.1; done";};'
    node.run("cat > /etc/apt/apt.conf.d/99stall; touch /run/stall", input=hook)
    return lambda: node.run("rm /run/stall")


def wait_for_stall(node):
    wait_until(lambda: node.host.file("/run/stalled").exists, 90, "apt to start")


def test_of_two_applies_at_once_one_is_told_who_holds_the_lock(lab, operator, node, tmp_path_factory):
    operator.configure("packages: {install: [tree]}")
    colleague = Operator(lab, tmp_path_factory.mktemp("colleague"))
    colleague.manage(node)
    release = stall_apt(node)
    first = operator.start(QUICK)
    wait_for_stall(node)

    for second in (colleague, operator):
        refused = second.hosts(QUICK, status=1)["node1"]
        assert refused["error"]["message"].startswith("the lock is held by root@")
        assert refused["changes"] == []

    release()
    said = first.communicate()
    assert first.returncode == 0, said


@pytest.mark.parametrize("how", [pytest.param("ctrl-c", marks=pytest.mark.full), "kill"])
def test_the_next_apply_finishes_after_the_controller_is_stopped(operator, node, how):
    operator.configure("packages: {install: [tree]}")
    release = stall_apt(node)
    controller = operator.start(QUICK)
    wait_for_stall(node)

    if how == "ctrl-c":
        os.killpg(controller.pid, signal.SIGINT)
    else:
        controller.kill()
    _, said = controller.communicate()
    release()

    if how == "ctrl-c":
        assert (controller.returncode, "Traceback" in said) == (130, False)
        assert "run the command again to finish" in said
    assert "trainer" in names(operator.hosts(QUICK)["node1"]["changes"])
    assert node.host.package("tree").is_installed
    assert [run["outcome"] for run in operator.hosts("history")["node1"]["runs"]] == ["done", "unfinished"]


@pytest.mark.full
def test_apply_finishes_what_a_power_cut_leaves_of_a_dpkg_run(operator, node):
    operator.configure("packages: {install: [tree]}")
    node.run("apt-get update && apt-get download tree && dpkg --unpack tree_*.deb")
    torn = "Status: install reinstreq half-installed"
    node.run(f"sed -i '/^Package: tree$/,/^$/s/^Status: .*/{torn}/' /var/lib/dpkg/status")
    node.run("touch /var/lib/dpkg/updates/0000")
    assert "dpkg was interrupted" in node.run("apt-get install -y tree", check=False).stderr

    assert "dpkg" in names(operator.hosts(QUICK)["node1"]["changes"])
    assert node.run("dpkg --audit").stdout == ""
    assert node.host.package("tree").is_installed


@pytest.mark.full
def test_the_next_apply_finishes_after_a_dropped_link(operator, node):
    operator.configure("packages: {install: [tree]}")
    operator.env["ANSIBLE_SSH_EXTRA_ARGS"] = "-o ServerAliveInterval=1"
    release = stall_apt(node)
    controller = operator.start(f"{QUICK} --timeout 2")
    wait_for_stall(node)
    node.cut_link()
    release()
    controller.communicate()
    assert controller.returncode == 4

    node.restore_link()
    operator.run(QUICK)
    assert node.host.user("trainer").exists


def test_a_full_disk_tears_no_file_and_the_next_apply_finishes(operator, node):
    operator.run("apply --only training")
    path = "/etc/hostprep/job.env"
    node.run(f"cp -a {path} /run/ && mount -t tmpfs -o size=4k,mode=755 small /etc/hostprep")
    node.run(f"cp -a /run/job.env {path}")
    before = node.host.file(path).content
    operator.configure("training: {env: {A: b}}")

    assert "disk is full" in operator.run("apply --only training", status=1).stdout
    assert node.host.file(path).content == before
    assert node.host.file("/etc/hostprep").listdir() == ["job.env"]

    node.run("mount -o remount,size=1m /etc/hostprep")
    operator.run("apply --only training")
    assert node.host.file(path).contains('A="b"')


@pytest.mark.full
def test_serial_stops_after_a_failed_batch(lab, operator):
    nodes = [lab.container(name, preinstalled=True) for name in ("first", "second", "third")]
    operator.manage(*nodes)
    operator.write("host_vars/second.yml", "hostprep_packages: {install: [no-such-thing]}")

    hosts = operator.hosts(f"{QUICK} --serial 1", status=1)

    assert [host["status"] for host in hosts.values()] == ["changed", "failed", "skipped"]
    assert [node.host.user("trainer").exists for node in nodes] == [True, False, False]


@pytest.mark.parametrize(
    "plant",
    ["ln -s /root/.ssh .ssh", "mkdir -m 700 .ssh && ln -s /root/.ssh/authorized_keys .ssh/authorized_keys"],
    ids=["folder", "file"],
)
def test_the_writer_does_not_follow_the_training_users_link(operator, node, plant):
    node.run(
        "useradd --create-home trainer; mkdir -p /root/.ssh; echo '# root only' > /root/.ssh/authorized_keys"
    )
    node.run(f"su - trainer -c '{plant}'")
    operator.configure(f"training: {{authorized_keys: ['{generate_key(operator.folder / 'key').strip()}']}}")

    said = operator.run("apply --only training", status=1).said

    assert "which a user other than root can change" in said
    assert "root only" not in said
    assert node.run("cat /root/.ssh/authorized_keys; stat -c %U /root/.ssh").stdout == "# root only\nroot\n"
