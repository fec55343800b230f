"""Changes that really lock the operator out, and access coming back by itself."""

import os
import signal

import pytest

from tests.e2e.operator import fingerprint
from tests.lab import wait_until

pytestmark = pytest.mark.lab

BLOCKS_SSH = "access: {fail2ban: false, confirm_within: %s, firewall: {ssh_from: [192.0.2.0/24]}}"
REFUSES_OPERATOR = "access: {fail2ban: false, confirm_within: %s, ssh: {options: {DenyUsers: admin}}}"
# Then no connection outlives the change, and only the node can help itself.
NO_SHARED_CONNECTION = {"ANSIBLE_SSH_ARGS": "-o ControlMaster=no"}


def can_log_in(node):
    return node.ssh("sudo true").returncode == 0


def wait_for_the_guard_to_leave(node):
    wait_until(lambda: not node.host.file("/var/lib/hostprep/guard.json").exists, 30, "the guard to end")


@pytest.mark.parametrize("configuration", [BLOCKS_SSH, REFUSES_OPERATOR], ids=["firewall", "sshd"])
def test_the_node_reverts_a_lockout_when_the_window_ends(operator, node, configuration):
    before = fingerprint(node)
    operator.configure(configuration % "20s")

    failed = operator.hosts("apply --only access --timeout 2", status=1, env=NO_SHARED_CONNECTION)["node1"]

    assert failed["error"]["message"].startswith("a new login failed")
    assert not can_log_in(node)
    wait_until(lambda: can_log_in(node), 60, "access to return")
    wait_for_the_guard_to_leave(node)
    assert fingerprint(node) == before
    assert operator.hosts("history")["node1"]["runs"][0]["outcome"] == "reverted"


def test_a_connection_that_is_still_open_does_not_confirm_but_reverts_at_once(operator, node):
    operator.configure(REFUSES_OPERATOR % "1h")
    failed = operator.hosts("apply --only access", status=1)["node1"]
    assert failed["error"]["message"].startswith("a new login failed")
    assert failed["changes"] == []
    assert can_log_in(node)


def test_a_lockout_reverts_across_a_power_cut_with_the_controller_dead(operator, node):
    operator.configure("access: {fail2ban: false, firewall: {allow: [8888]}}")
    operator.run("apply --only access")
    before = fingerprint(node)
    operator.configure(BLOCKS_SSH % "1h")

    controller = operator.start("apply --only access --timeout 60")
    wait_until(lambda: "192.0.2.0/24" in node.run("iptables -S").stdout, 60, "the bad rule")
    os.killpg(controller.pid, signal.SIGKILL)
    controller.communicate()
    assert not can_log_in(node)
    node.power_off()
    node.power_on(wait_for_ssh=False)

    wait_until(lambda: can_log_in(node), 60, "access to return")
    wait_for_the_guard_to_leave(node)
    assert fingerprint(node) == before
    assert "8888" in node.run("ufw status").stdout


def test_a_setting_that_sshd_rejects_never_stays(operator, node):
    before = fingerprint(node)
    operator.configure("access: {fail2ban: false, ssh: {options: {NoSuchOption: 1}}}")
    assert "Bad configuration option: NoSuchOption" in operator.run("apply --only access", status=1).stdout
    assert fingerprint(node) == before
    assert "Status: inactive" in node.run("ufw status").stdout


@pytest.mark.full
def test_a_rollback_that_locks_out_is_reverted_too(operator, node):
    drop_in = "/etc/ssh/sshd_config.d/00-hostprep.conf"
    operator.configure(
        "access: {fail2ban: false, firewall: false, ssh: {options: {PubkeyAuthentication: yes}}}"
    )
    operator.run("apply --only access")
    node.run("echo 'PubkeyAuthentication no' > /etc/ssh/sshd_config.d/60-later.conf; systemctl reload ssh")

    assert "a new login failed" in operator.run("rollback", status=1).stdout

    assert node.host.file(drop_in).exists
    assert can_log_in(node)


@pytest.mark.parametrize("edit", ["Port 2222", "AllowUsers somebody-else"])
def test_sshd_is_not_reloaded_over_an_edit_that_no_revert_could_unload(operator, node, edit):
    node.run(f"echo '{edit}' > /etc/ssh/sshd_config.d/60-forgotten.conf")
    operator.configure("access: {fail2ban: false}")
    assert "what sshd has not read yet" in operator.run("apply --only access").stdout
    assert can_log_in(node)


@pytest.mark.full
def test_the_operators_own_key_is_not_rolled_back_from_under_them(operator, node):
    key = operator.lab.key.with_suffix(".pub").read_text().strip()
    operator.configure(f"training: {{user: admin, authorized_keys: ['{key}']}}")
    operator.run("apply --only training")
    node.run("sed -i 1d /home/admin/.ssh/authorized_keys")
    assert "a new login failed" in operator.run("rollback", status=1).stdout
    assert can_log_in(node)
