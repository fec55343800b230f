"""history and rollback on a real node."""

import pytest

from tests.e2e.operator import fingerprint, names
from tests.lab.node import generate_key

pytestmark = pytest.mark.lab


def test_rollback_leaves_every_path_byte_identical(lab, operator):
    nodes = [lab.container(name, preinstalled=True) for name in ("node1", "node2")]
    operator.manage(*nodes)
    for node in nodes:
        # Users are not undone, and adding one rewrites /etc/passwd.
        node.run("useradd --create-home trainer")
    nodes[0].run("printf 'NCCL_TOPO_FILE=/opt/topo.xml' > /etc/nccl.conf; chmod 640 /etc/nccl.conf")
    nodes[0].run("ufw allow 9000/tcp; install -d -m 750 /data/runs")
    before = [fingerprint(node) for node in nodes]
    key = generate_key(operator.folder / "colleague").strip()
    operator.configure(f"training: {{peer_ssh: true, authorized_keys: ['{key}']}}")
    operator.run("apply")
    assert [fingerprint(node) for node in nodes] != before

    shown = operator.run("rollback").stdout

    assert "ufw: active -> inactive" in shown
    for node, original in zip(nodes, before, strict=True):
        assert fingerprint(node) == original
        assert "-P INPUT ACCEPT" in node.run("iptables -S").stdout
        assert not node.host.service("fail2ban").is_running
        assert "passwordauthentication yes" in node.run("sshd -T").stdout
    assert "no run to roll back" in operator.run("rollback").stdout


@pytest.mark.full
def test_rollback_goes_back_run_by_run_and_spares_what_others_did(operator, node):
    def nccl():
        return node.host.file("/etc/nccl.conf").content_string

    for timeout in (18, 19, 20, 21):
        operator.configure(
            f"network: {{nccl: {{NCCL_IB_TIMEOUT: {timeout}}}}}\npackages: {{install: [tree]}}"
        )
        operator.run("apply --only network,training,packages")
    runs = operator.hosts("history")["node1"]["runs"]
    assert [names(run["changes"]) for run in runs[:3]] == [{"/etc/nccl.conf"}] * 3
    assert node.run("stat -c '%a %U' /var/lib/hostprep/journal").stdout == "700 root\n"

    operator.run("rollback")
    assert "TIMEOUT=20" in nccl()
    operator.run(f"rollback --to {runs[-1]['id']}")
    assert "TIMEOUT=18" in nccl()
    outcomes = [run["outcome"] for run in operator.hosts("history")["node1"]["runs"]]
    assert outcomes == ["done", "done", "rolled back", "rolled back", "rolled back", "done"]

    node.run(
        "echo '# mine' >> /etc/profile.d/hostprep.sh; echo NCCL_MINE=1 >> /etc/nccl.conf; touch /data/runs/x"
    )
    left = {note["subject"]: note["reason"] for note in operator.hosts("rollback")["node1"]["notes"]}
    assert left == {
        "/etc/profile.d/hostprep.sh": "it was changed since by someone else, so it is left as it is",
        "packages": "tree",
        "users": "trainer",
        "/data/runs": "it holds data",
        "/data": "it holds data",
    }
    assert node.host.file("/etc/profile.d/hostprep.sh").contains("# mine")
    assert nccl() == "NCCL_MINE=1\n"
    assert "no host has a run" in operator.run("rollback --to yesterday", status=2).stderr


@pytest.mark.full
def test_repeating_a_rollback_that_missed_a_host_finishes_it_and_goes_no_further(lab, operator):
    nodes = [lab.container(name, preinstalled=True) for name in ("node1", "node2")]
    operator.manage(*nodes)
    for timeout in (18, 19):
        operator.configure(f"network: {{nccl: {{NCCL_IB_TIMEOUT: {timeout}}}}}")
        operator.run("apply --only network")
    nodes[1].power_off()
    operator.run("rollback --timeout 2", status=4)
    assert "may have missed the last rollback" in operator.run("rollback --timeout 2", status=4).stderr
    nodes[1].power_on()
    operator.run("rollback")
    assert all(node.host.file("/etc/nccl.conf").contains("TIMEOUT=18") for node in nodes)
