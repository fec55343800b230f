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
