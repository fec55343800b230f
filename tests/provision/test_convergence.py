"""Probe, plan, apply and probe again, through the in-process transport."""

from hostprep.errors import HostprepError
from hostprep.jobs.rollback import spare_jobs
from hostprep.node.writer import applied
from hostprep.provision.convergence import Convergence
from hostprep.provision.history import Rollback
from hostprep.provision.host import Part
from hostprep.provision.resources import Note, file
from tests.stand_ins.fleet import reasons, statuses

SWAPPINESS = "/proc/sys/vm/swappiness"
CONFIG = "kernel: {sysctl: {vm.swappiness: 7}}"


def part(wants, *paths):
    return Part("driver.test", lambda _: True, lambda _: [f"file:{path}" for path in paths], wants)


def awaiting_a_reboot(fleet, that_helps=True):
    """A part that asks for a reboot until the node has had one."""

    def wants(host):
        if not (that_helps and "reboot" in fleet[host.name].events):
            yield Note("reboot", "modules", "they are not loaded", gpus_wait_for_it=True)

    return part(wants)


def fail_at(node, step):
    def fail(done):
        if done == step:
            raise HostprepError("it broke")

    node.after_step = fail


def test_a_second_apply_changes_nothing(fleet):
    fleet.configure(CONFIG)
    assert set(statuses(fleet.apply("kernel")).values()) == {"changed"}
    assert [node.text(SWAPPINESS) for node in fleet.nodes.values()] == ["7"] * 3

    assert set(statuses(fleet.apply("kernel")).values()) == {"unchanged"}
    assert fleet.transport.puts == [["node1", "node2", "node3"]]


def test_a_silent_host_and_one_outside_the_limit_hold_no_other_up(fleet):
    fleet.configure(CONFIG)
    fleet["node1"].is_up = False
    assert statuses(fleet.apply("kernel", limit=["node1", "node2"])) == {
        "node1": "unreachable",
        "node2": "changed",
    }
    assert [node.text(SWAPPINESS) for node in fleet.nodes.values()] == ["60", "7", "60"]


def test_a_value_that_something_sets_back_fails_the_host(fleet):
    fleet.configure(CONFIG)
    fleet["node2"].after_step = lambda _: fleet["node2"].put({SWAPPINESS: "60\n"})
    reports = fleet.apply("kernel")
    assert statuses(reports) == {"node1": "changed", "node2": "failed", "node3": "changed"}
    assert "vm.swappiness is 60, not 7" in reports["node2"].failure.message
    assert "vm.swappiness" not in [change.name for change in reports["node2"].made]


def test_what_appears_only_after_a_change_is_planned_in_a_further_round(fleet):
    def wants(host):
        yield file("/etc/first", "1", "")
        if host.snapshot.state("file", "/etc/first"):
            yield file("/etc/second", "2", "")

    report = fleet.apply(parts=[part(wants, "/etc/first", "/etc/second")], limit=["node1"])["node1"]
    assert (report.status, [change.name for change in report.made]) == (
        "changed",
        ["/etc/first", "/etc/second"],
    )
    assert fleet.transport.puts == [["node1"], ["node1"]]


def test_a_failed_batch_keeps_the_later_ones_untouched(fleet):
    fleet.configure(CONFIG)
    fail_at(fleet["node2"], "main")
    assert statuses(fleet.apply("kernel", serial=1)) == {
        "node1": "changed",
        "node2": "failed",
        "node3": "skipped",
    }
    assert fleet["node3"].text(SWAPPINESS) == "60"


def test_a_host_that_changed_between_the_plan_and_the_lock_is_credited_with_nothing(fleet):
    fleet.configure(CONFIG)
    with fleet.command("apply", ["node1"]) as hosts:
        work = Convergence(hosts, [part(lambda _: [file("/etc/a", "ours", "")], "/etc/a")], is_apply=True)
        work.look()
        fleet["node1"].put({"/etc/a": "theirs"})
        work.apply()
    assert (work.reports["node1"].status, work.reports["node1"].made) == ("failed", [])
    assert fleet["node1"].text("/etc/a") == "theirs"


def test_only_an_apply_records_its_configuration(fleet):
    for is_apply in (False, True):
        with fleet.command("apply", ["node1"]) as hosts:
            parts = [part(lambda _, text=str(is_apply): [file("/etc/a", text, "")], "/etc/a")]
            work = Convergence(hosts, parts, is_apply)
            work.look()
            work.apply()
        assert (applied.load(fleet["node1"]) is not None) == is_apply


def test_no_host_is_rebooted_unasked_and_one_goes_first_when_asked(fleet):
    parts = [awaiting_a_reboot(fleet)]
    assert set(statuses(fleet.apply(parts=parts)).values()) == {"pending"}
    assert fleet.transport.puts == []

    assert set(statuses(fleet.apply(parts=parts, reboot=True)).values()) == {"changed"}
    assert fleet.transport.puts == [["node1"], ["node2", "node3"]]


def test_a_reboot_that_did_not_help_spares_the_other_hosts(fleet):
    reports = fleet.apply(parts=[awaiting_a_reboot(fleet, that_helps=False)], reboot=True)
    assert statuses(reports) == {"node1": "failed", "node2": "skipped", "node3": "skipped"}
    assert reports["node1"].failure.message == "the reboot did not help: modules: they are not loaded"


def test_a_job_waits_for_a_reboot_that_its_gpus_need_and_for_no_other(fleet):
    fleet.configure(f"jobs: [{fleet.write_job()}]")
    report = fleet.apply("job", parts=[awaiting_a_reboot(fleet)])["node1"]
    assert (reasons(report, "deferred"), fleet.states()) == (["it starts after the reboot"], {})

    fleet.apply("job", parts=[part(lambda _: [Note("reboot", "a driver", "its words decide nothing")])])
    assert fleet.states() == {"node1": "running"}


def test_a_job_on_two_nodes_is_paused_on_both_and_resumed_after_the_last_reboot(fleet):
    fleet.write_job("nodes: 2")
    fleet.start()
    parts, limit = [awaiting_a_reboot(fleet)], ["node1", "node2"]
    assert set(statuses(fleet.apply("job", parts=parts, limit=limit, reboot=True)).values()) == {"pending"}

    fleet["node2"].events = events = fleet["node1"].events
    events.clear()
    rebooted = []
    for name in limit:
        fleet[name].after_step = lambda step, name=name: step == "reboot" and rebooted.append(name)
    parts = [part(lambda host: [] if host.name in rebooted else [Note("reboot", "modules", "not loaded")])]
    fleet.apply("job", parts=parts, limit=limit, reboot=True, pause_jobs=True)
    assert events == ["stop demo", "stop demo", "reboot", "reboot", "start demo", "start demo"]
    assert fleet.states() == {"node1": "running", "node2": "running"}


def test_a_rollback_puts_values_back_and_leaves_the_job(fleet):
    fleet.configure(f"{CONFIG}\njobs: [{fleet.write_job()}]")
    fleet.apply("kernel", "job")
    with fleet.command("rollback") as hosts:
        work = Rollback.plan(hosts, None, spare_jobs)
        work.apply()
    assert [node.text(SWAPPINESS) for node in fleet.nodes.values()] == ["60"] * 3
    assert "demo" in reasons(work.reports["node1"], "not_undone")
    assert fleet.states() == {"node1": "running"}
