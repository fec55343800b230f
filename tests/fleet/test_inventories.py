"""Inventories mean what they mean to Ansible. No host is contacted."""

import json
import subprocess
import sys

import pytest

from hostprep.config.loading import load_settings
from hostprep.fleet.connection import Connection
from hostprep.fleet.inventory import read_inventory
from hostprep.fleet.invocation import new_invocation
from hostprep.fleet.transport.ansible import AnsibleTransport


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def read(source, **options):
        with new_invocation("plan") as run:
            return read_inventory(
                AnsibleTransport(Connection([str(source)], **options), run), load_settings(None)
            )

    return read


def ansible(tool, *arguments):
    command = [sys.executable, "-m", f"ansible.cli.{tool}", *arguments]
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True
    ).stdout


def test_ranges_limits_templates_and_vaults(read, tmp_path):
    (tmp_path / "hosts.ini").write_text("[gpu]\nn[01:03]\n[other]\nlogin\n")
    (tmp_path / "hostprep.yaml").write_text("hosts: gpu")
    (tmp_path / "password").write_text("hush")
    vaulted = ansible("vault", "encrypt_string", "--vault-password-file=password", "--name=who", "ml")
    (tmp_path / "group_vars").mkdir()
    (tmp_path / "group_vars/gpu.yml").write_text(
        f"{vaulted}\nhostprep_training: {{user: '{{{{ who }}}}', root: '/{{{{ inventory_hostname }}}}'}}"
    )

    inventory = read("hosts.ini", limit="!n02", options=["--vault-password-file=password"])

    assert (list(inventory.hosts), inventory.selected) == (["n01", "n02", "n03"], ["n01", "n03"])
    training = inventory.hosts["n03"].config.training
    assert (training.user, training.root) == ("ml", "/n03")


@pytest.mark.parametrize(
    ("encoding", "name", "text"),
    [
        ("utf-8-sig", "hosts.ini", "[gpu]\nn[1:2] \n"),
        ("utf-16", "hosts", "[gpu]\nn[1:2]\n"),
        ("utf-16", "hosts.yml", "gpu:\n  hosts:\n    n[1:2]:\n"),
    ],
)
def test_inventories_and_their_variables_as_windows_saves_them(read, tmp_path, encoding, name, text):
    (tmp_path / "group_vars").mkdir()
    for path, content in {name: text, "group_vars/gpu.yml": "hostprep_training: {root: /données}\n"}.items():
        (tmp_path / path).write_text(content, encoding=encoding, newline="\r\n")
    roots = {name: host.config.training.root for name, host in read(name).hosts.items()}
    assert roots == {"n1": "/données", "n2": "/données"}


def test_a_dynamic_inventory(read, tmp_path):
    listing = {"gpu": {"hosts": ["a"]}, "_meta": {"hostvars": {"a": {"hostprep_profile": "server"}}}}
    (tmp_path / "cloud").write_text(f"#!/bin/sh\necho '{json.dumps(listing)}'\n")
    (tmp_path / "cloud").chmod(0o755)
    assert read("cloud").hosts["a"].config.profile == "server"


@pytest.mark.parametrize("name", ["deepops-virtual-large-slurm.ini", "kubespray-nodes.yml"])
def test_real_inventories(read, captures, name):
    source = captures / "inventories" / name
    groups = json.loads(ansible("inventory", "--list", "-i", source))
    expected = {host for group in groups.values() for host in group.get("hosts", ())}
    assert set(read(source).hosts) == expected != set()


def test_what_ansible_says_as_it_is_imported_reaches_the_user(hostprep):
    (hostprep.folder / "hosts.ini").write_text("n1\n")
    (hostprep.folder / "ansible.cfg").write_text("forks = 3\n")
    assert "no section headers" in hostprep("plan", "-i", "hosts.ini", status=2).stderr


def test_each_host_is_reached_as_its_own_variables_and_ansible_cfg_say(read, tmp_path):
    (tmp_path / "ansible.cfg").write_text("[defaults]\nremote_user = ops\ntimeout = 7\n")
    (tmp_path / "hosts.ini").write_text(
        "usual ansible_host=10.0.0.1\n"
        "root ansible_user=root ansible_port=2222 ansible_ssh_common_args='-J \"gate way\"'\n"
        "typed ansible_become_password=hush\n"
        "doas ansible_become_method=su\n"
        "docker ansible_connection=no.such.plugin\n"
        "broken ansible_host='{{ nothing }}'\n"
        "here ansible_connection=local\n"
    )
    routes = {name: host.route for name, host in read("hosts.ini").hosts.items()}

    usual, root = routes["usual"], routes["root"]
    assert (usual.address, usual.timeout, usual.sudo_password) == ("10.0.0.1", 7, None)
    assert 'User="ops"' in usual.ssh
    assert ("sudo" in usual.root_command, "sudo" in usual.login_command) == (True, False)
    assert {"Port=2222", "gate way"} < set(root.ssh)
    assert root.root_command == root.login_command
    assert routes["typed"].sudo_password == "hush"
    assert (routes["doas"].root_command, routes["docker"], routes["broken"]) == (None, None, None)
    assert routes["here"].ssh == []


def cached(tmp_path):
    return list(tmp_path.glob("cache/hostprep/inventories/*"))


def test_a_plain_inventory_is_resolved_once_and_again_after_any_change(read, tmp_path, monkeypatch):
    def port():
        return next((word for word in read("hosts.ini").hosts["n1"].route.ssh if "Port=" in word), None)

    (tmp_path / "hosts.ini").write_text("# no password here\nn1\n")
    assert port() is None
    with monkeypatch.context() as patched:
        patched.delattr(AnsibleTransport, "resolve_inventory")
        assert port() is None

    (tmp_path / "ansible.cfg").write_text("[defaults]\nremote_port = 1\n")
    assert port() == "Port=1"
    monkeypatch.setenv("ANSIBLE_REMOTE_PORT", "2")
    assert port() == "Port=2"
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/main").write_text("ansible_port: 3")
    (tmp_path / "host_vars").mkdir()
    (tmp_path / "host_vars/n1").symlink_to(tmp_path / "elsewhere")
    assert port() == "Port=3"
    (tmp_path / "elsewhere/main").write_text("ansible_port: 4")
    assert port() == "Port=4"


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("n1 ansible_host=\"{{ lookup('env', 'USER') }}\"", []),
        ("n1 ansible_ssh_private_key_file=$HOME/key", []),
        ("n1 ansible_become_pass=hush", []),
        ("n1 ansible_ssh_common_args='-o SetEnv=API_TOKEN=hush'", []),
        ("n1 ansible_ssh_common_args='-o \"ProxyCommand=via http://me:hush@proxy\"'", []),
        ("n1", ["--extra-vars=hostprep_profile=server"]),
        ('#!/bin/sh\necho \'{"all": {"hosts": ["n1"]}, "_meta": {"hostvars": {} } }\'', []),
    ],
)
def test_what_may_change_by_itself_or_be_secret_is_never_cached(read, tmp_path, text, options):
    (tmp_path / "hosts").write_text(text)
    (tmp_path / "hosts").chmod(0o755 if text.startswith("#!") else 0o644)
    assert list(read("hosts", options=options).hosts) == ["n1"]
    assert cached(tmp_path) == []
