"""Each kind that edits somebody else's file puts it back to the byte."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostprep.errors import HostprepError
from hostprep.node.system import files
from hostprep.node.writer.kinds import WRITABLE
from tests.stand_ins.machine import UFW_FILES

FSTAB = "# /data ext4 comment\nnone  /my\\040data\ttmpfs  defaults  0 0\nUUID=gone /old ext4 nofail 0 2"


def there_and_back(machine, kind, name, state):
    """The file while it has the state."""
    kind = WRITABLE[kind]
    path = machine.path(kind.path(name))
    original, before = path.read_bytes(), kind.read(machine, name)
    kind.write(machine, name, state)
    changed = path.read_bytes()
    assert kind.read(machine, name) == state
    kind.write(machine, name, before)
    assert path.read_bytes() == original
    return changed


@given(original=st.lists(st.sampled_from([b"a", b"\n", b"\r\n", b"\xff", b"# "])).map(b"".join))
def test_a_block(machine, original):
    machine.put({"/etc/shared": original})
    assert b"\nours\n" in there_and_back(machine, "block", "/etc/shared", "ours\n")


def test_a_block_with_a_lost_marker_is_not_guessed_at(machine):
    machine.put({"/etc/shared": "# BEGIN hostprep\nours\ntheirs\n"})
    with pytest.raises(HostprepError, match="do not make one pair"):
        WRITABLE["block"].write(machine, "/etc/shared", "")


@pytest.mark.parametrize("rule", ["22/tcp from 0.0.0.0/0", "1:9/udp from ::/0", "all from 10.0.0.2"])
def test_a_firewall_rule(machine, rule):
    machine.put(UFW_FILES)
    assert b" -j ACCEPT\n" in there_and_back(machine, "firewall_rule", rule, "allow")


def test_a_rule_that_is_put_back_returns_to_its_place(machine):
    machine.put(UFW_FILES)
    rules = [f"{port}/tcp from 0.0.0.0/0" for port in (80, 22, 9000)]
    for rule in rules:
        WRITABLE["firewall_rule"].write(machine, rule, "allow")
    for rule in rules:
        assert rule.split("/")[0].encode() + b" -j" not in there_and_back(
            machine, "firewall_rule", rule, None
        )


def test_fstab_changes_in_one_field(machine):
    machine.put({"/etc/fstab": FSTAB})
    changed = there_and_back(machine, "fstab", "/my data", "defaults,noatime")
    assert changed.decode() == FSTAB.replace("defaults", "defaults,noatime")


def test_an_fstab_that_does_not_verify_is_not_installed(machine):
    machine.put({"/etc/fstab": FSTAB})
    before = machine.contents("/etc")
    with pytest.raises(HostprepError, match="does not verify"):
        WRITABLE["fstab"].write(machine, "/my data", "two words")
    assert machine.contents("/etc") == before


def test_roots_own_link_is_followed_and_stays_a_link(machine):
    machine.path("/etc/link").symlink_to("/etc/hosts")
    files.write(machine, "/etc/link", files.File(b"new", files.Permissions.ours(0o644)))
    assert (machine.text("/etc/hosts"), machine.path("/etc/link").is_symlink()) == ("new", True)


def test_a_planted_fifo_does_not_hang_the_reader(machine):
    os.mkfifo(machine.path("/etc/fifo"))
    with pytest.raises(HostprepError, match="not a regular file"):
        files.read(machine, "/etc/fifo")
