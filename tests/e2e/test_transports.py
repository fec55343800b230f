"""Reading over ssh gives what reading through Ansible gives, however the inventory says to log in."""

import json
import shlex
import sys
import tempfile

import pytest

from tests.e2e.operator import Operator
from tests.lab import Lab
from tests.lab.node import generate_key

pytestmark = pytest.mark.lab

THROUGH_ANSIBLE = {"HOSTPREP_TRANSPORT": "ansible"}
PROGRAMS = "/run/hostprep-programs"  # which only the direct transport leaves
SECRET = 'it\'s $a "long" sésame'
# They change by themselves.
VOLATILE = ("memory", "space", "kernel_events")


@pytest.fixture(scope="module")
def nodes():
    with Lab() as lab:
        yield [lab.container(name, preinstalled=True) for name in ("node1", "jump")]


@pytest.fixture
def node(nodes):
    yield nodes[0]
    nodes[0].run("echo 'admin ALL=(ALL) NOPASSWD:ALL' > /etc/sudoers.d/admin; iptables -F INPUT")


@pytest.fixture
def operator(node, tmp_path):
    operator = Operator(node.lab, tmp_path)
    operator.manage(node)
    # A connection that an earlier test has opened would pass over what this one changes.
    operator.env["ANSIBLE_SSH_CONTROL_PATH_DIR"] = tempfile.mkdtemp(dir=node.lab.folder)
    return operator


def snapshot(operator, node, options="", env=None, is_direct=None):
    node.run(f"rm -rf {PROGRAMS}")
    operator.run(f"doctor --save saved {options}", status=None, env=env)
    assert node.host.file(PROGRAMS).exists == (env is None if is_direct is None else is_direct)
    saved = json.loads((path := operator.folder / "saved/node1.json").read_text())
    path.unlink()
    assert len(saved["sections"]) > 30
    for name in saved["sections"].keys() & VOLATILE:
        saved["sections"][name] = list(saved["sections"][name])  # read, or why not
    return saved


def assert_same_snapshot(operator, node, options=""):
    direct = snapshot(operator, node, options)
    other = snapshot(operator, node, options, THROUGH_ANSIBLE)
    assert [name for name, found in direct["sections"].items() if found != other["sections"][name]] == []
    assert direct == other
    return direct


def require_sudo_password(node):
    node.run("chpasswd", input=f"admin:{SECRET}\n")
    node.run("echo 'admin ALL=(ALL) ALL' > /etc/sudoers.d/admin")


def stored(operator):
    files = [path for top in (".state", ".cache") for path in (operator.folder / top).rglob("*")]
    return "".join(path.read_text(errors="replace") for path in files if path.is_file())


def test_plainly(operator, node):
    assert_same_snapshot(operator, node)


def test_behind_a_jump_host_that_ansible_cfg_names(operator, node, nodes):
    node.run(f"iptables -A INPUT -s {node.lab.controller_address} -p tcp --dport 22 -j REJECT")
    operator.run("plan", status=4)
    operator.write("ansible.cfg", f"[ssh_connection]\nssh_extra_args = -F {node.lab.ssh_config} -J jump\n")

    direct = assert_same_snapshot(operator, node)

    assert nodes[1].address in json.dumps(direct["sections"])


def test_with_a_sudo_password(operator, node):
    require_sudo_password(node)
    operator.write("password", "wrong\n")
    for options, cause in {
        "": "sudo needs a password",
        "--become-password-file password": "sudo refused",
    }.items():
        direct, other = (operator.hosts(f"plan {options}", 1, env=env) for env in (None, THROUGH_ANSIBLE))
        assert direct == other
        assert cause in direct["node1"]["error"]["message"]

    operator.write("password", f"{SECRET}\n")
    assert_same_snapshot(operator, node, "--become-password-file password")


def test_with_vaulted_variables_which_are_never_on_disk(operator, node):
    require_sudo_password(node)
    operator.write("vault-password", "hush\n")
    variables = {"ansible_become_password": SECRET, "hostprep_training": {"user": "vaulted-user"}}
    operator.write("group_vars/all.yml", json.dumps(variables))
    vault = [sys.executable, "-m", "ansible.cli.vault", "encrypt", "--vault-password-file=vault-password"]
    operator.lab.run([*vault, "group_vars/all.yml"], cwd=operator.folder, check=True)

    direct = assert_same_snapshot(operator, node, "--vault-password-file vault-password")

    assert "user:vaulted-user" in direct["states"]
    with operator.start(
        "exec -b --vault-password-file vault-password -- sh -c 'id -u; sleep 600'"
    ) as running:
        assert running.stdout.readline() == "0\n"
        meanwhile = stored(operator)
        running.terminate()
    assert "inventory.yml" in meanwhile
    assert not [word for word in ("vaulted-user", "long", "hush") if word in meanwhile]
    operator.run("plan", status=2)


@pytest.mark.full
def test_with_an_ssh_password(operator, node):
    node.run("chpasswd", input=f"admin:{SECRET}\n")
    generate_key(operator.folder / "unknown-key")
    operator.manage(node, ansible_ssh_private_key_file=operator.folder / "unknown-key")
    operator.write("group_vars/all.yml", json.dumps({"ansible_password": SECRET}))
    direct = snapshot(operator, node)
    node._close_ssh_masters()
    assert operator.run("ssh node1 -- id -un").stdout == "admin\n"
    assert direct["states"] == snapshot(operator, node, env=THROUGH_ANSIBLE)["states"]
    assert "long" not in stored(operator)


def test_a_changed_host_key_is_refused_by_both_until_ansible_cfg_says_otherwise(operator, node):
    operator.write("known_hosts", f"{node.address} {generate_key(operator.folder / 'other-key')}")
    options = shlex.join(["-F", "/dev/null", "-o", f"UserKnownHostsFile={operator.folder}/known_hosts"])
    operator.manage(node, ansible_ssh_common_args=options)

    direct, other = (operator.hosts("plan", status=4, env=env) for env in (None, THROUGH_ANSIBLE))

    assert direct == other
    assert "host key is not the one in your known_hosts" in direct["node1"]["error"]["message"]
    operator.run("exec -- true", status=4)
    operator.run("ssh node1 -- true", status=255)
    operator.write("ansible.cfg", "[defaults]\nhost_key_checking = false\n")
    operator.run("exec -- true")


def test_another_connection_plugin_goes_through_ansible_by_itself(operator, node):
    direct = snapshot(operator, node)
    plugin = "from ansible.plugins.connection import ssh\nDOCUMENTATION = ssh.DOCUMENTATION\n"
    operator.write("plugins/own.py", f"{plugin}class Connection(ssh.Connection):\n    pass\n")
    operator.write("ansible.cfg", "[defaults]\nconnection_plugins = plugins\n")
    operator.manage(node, ansible_connection="own")

    assert snapshot(operator, node, is_direct=False) == direct
    ran = operator.hosts("exec -- sh -c 'id -un; echo {{ x }} >&2; exit 3'", status=1)["node1"]
    assert (ran["status"], ran["stdout"], ran["stderr"]) == (3, "admin\n", "{{ x }}\n")
    assert "only Ansible can reach node1" in operator.run("ssh node1", status=1).said


def test_a_probe_finds_units_as_systemctl_does_also_by_an_alias(operator, node):
    names = ["ssh.service", "sshd.service", "fail2ban.service", "no-such.service", "apt-daily.timer", "ssh"]
    program = f"from hostprep.node.probe.machine import *; print(*map(ProbedMachine().is_active, {names}))"
    operator.run("top")
    said = node.run(f"cd {PROGRAMS}/* && python3 -c {shlex.quote(program)}").stdout.split()
    expected = node.run(f"systemctl is-active {' '.join(names)}", check=False).stdout.split()
    assert said == [str(state == "active") for state in expected]
    assert said[:4] == ["True", "True", "False", "False"]


def test_a_node_whose_run_folder_cannot_take_the_program_still_answers(operator, node):
    node.run(f"rm -rf {PROGRAMS}; touch {PROGRAMS}")
    assert operator.hosts("top")["node1"]["error"] is None
    node.run(f"rm {PROGRAMS}")
