"""applied.json holds what stands, and nothing that is private."""

import json
from dataclasses import replace

import pytest

from hostprep.node.writer import applied, guard, steps
from hostprep.protocol import paths
from hostprep.protocol.changes import Change
from hostprep.protocol.host_plan import HostPlan
from tests.node.writer.test_crashes import OWNER, Node, quick  # noqa: F401
from tests.stand_ins.machine import configuration

PRIVATE = {"training": {"env": {"DATABASE": "hunter2", "HF_HOME": None}}}
LOCKS_OUT = {"ssh": {"options": {"DenyUsers": "admin"}}}
OFF = {"enabled": False}


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


def record(run, config):
    return {"run": run, "name": "node1", "config": config, "peers": {}, "controllers": []}


def carry_out(node, run, *later_steps, **fields):
    order = replace(HostPlan(run, "apply", "me", "0123", [], node.last_run, confirm_within=3600), **fields)
    node.last_run = run
    for step in ("begin", *later_steps):
        steps.perform(node, order, step, b"program")


def apply(node, run, config):
    carry_out(node, run, "done", applied=record(run, config))


def roll_back(node, *runs, outcome="done"):
    carry_out(node, f"undo-{runs[0]}", outcome, command="rollback", undoes=list(runs))


def apply_unconfirmed(node, run, config, part="access.sshd"):
    state = {"content": run, "mode": "0644", **OWNER}
    changes = [Change(part, "file", f"/etc/ssh/{run}.conf", None, state, "why", "guarded")]
    carry_out(node, run, "guarded", applied=record(run, config), changes=changes)


def leave_as_an_earlier_release(node, run, config):
    node.put({paths.APPLIED: json.dumps({"version": 1, **record(run, config)})})


def config_of(node):
    config = applied.load_whole(node)["config"]
    configuration(json.dumps(config))
    return config


def test_only_root_can_read_the_values_of_training_env(node):
    leave_as_an_earlier_release(node, "a", PRIVATE)
    assert applied.is_exposed(applied.load(node))
    apply(node, "b", PRIVATE)
    modes = {mode & 0o777 for mode, data in node.contents(paths.HOME).values() if b"hunter2" in (data or b"")}
    assert (modes, config_of(node)) == ({0o600}, PRIVATE)
    assert applied.load(node)["config"]["training"]["env"] == {"DATABASE": "***", "HF_HOME": None}
    assert not applied.is_exposed(applied.load(node))


def test_each_rollback_goes_back_to_the_configuration_before(node):
    leave_as_an_earlier_release(node, "a", PRIVATE)
    for run in "bcd":
        apply(node, run, {"training": {"user": run}})
    roll_back(node, "d")
    assert config_of(node) == {"training": {"user": "c"}}
    roll_back(node, "b", "c")
    assert (config_of(node), "hunter2" in node.text(paths.APPLIED)) == (PRIVATE, False)
    roll_back(node, "a")
    assert applied.load(node) is None


def test_a_rollback_that_fails_leaves_the_configuration(node):
    apply(node, "a", PRIVATE)
    roll_back(node, "a", outcome="failed")
    assert config_of(node) == PRIVATE


def test_a_rollback_to_before_the_first_record_leaves_none(node):
    leave_as_an_earlier_release(node, "b", PRIVATE)
    roll_back(node, "a")
    assert applied.load(node) is None


@pytest.mark.parametrize(
    ("before", "wanted", "standing"),
    [
        ({}, LOCKS_OUT, None),
        (
            {"ssh": {"keys_only": False}},
            LOCKS_OUT | {"fail2ban": OFF},
            {"ssh": {"keys_only": False}, "fail2ban": OFF},
        ),
        (None, LOCKS_OUT, {"firewall": OFF, "ssh": OFF}),
        (OFF, LOCKS_OUT, {"firewall": OFF, "ssh": OFF}),
        ({}, OFF, {"fail2ban": OFF}),
    ],
)
def test_what_the_guard_reverts_leaves_the_configuration_and_the_rest_stays(node, before, wanted, standing):
    if before is not None:
        apply(node, "a", {"access": before})
    apply_unconfirmed(node, "b", {"access": wanted, **PRIVATE})
    node.reboot()
    assert not node.exists("/etc/ssh/b.conf")
    assert config_of(node) == PRIVATE | ({"access": standing} if standing else {})
    assert applied.load(node)["config"].get("access") == standing


def test_the_guard_reverts_two_unconfirmed_runs_and_the_operators_keys(node):
    apply(node, "a", {})
    apply_unconfirmed(node, "b", {"access": LOCKS_OUT})
    apply_unconfirmed(node, "c", {"access": LOCKS_OUT, "training": {"peer_ssh": True}}, "training.keys")
    node.reboot()
    assert (config_of(node), guard.Guard.load(node)) == ({}, None)
