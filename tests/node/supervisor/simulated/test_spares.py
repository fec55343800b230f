"""When a spare takes a rank, when it does not, and who is told."""

from pathlib import Path

import pytest

from hostprep.node.jobs.preflight import Obstacle
from hostprep.node.jobs.volumes import Outage
from hostprep.node.supervisor.lifecycle import Lifecycle
from hostprep.node.supervisor.state_store import StateStore
from hostprep.protocol.assignment import Assignment
from tests.node.supervisor.simulated.launcher import exits, fails, idles
from tests.node.supervisor.simulated.pool import GRACE
from tests.node.supervisor.simulated.test_retries import SICK

LONG = {"replace": 900, "peer": 120}


def running(cluster, *shape, **changes):
    pool = cluster(*shape, **changes)
    pool.until_on("abcd"[: pool.size])
    return pool.run_for(10)


def replacements(host):
    return [(each["old"], each["new"], each["reason"]) for each in host.spec.replacements]


@pytest.mark.parametrize(("lost", "ranks"), [("a", "cb"), ("b", "ac")])
def test_a_spare_takes_the_rank_once_the_grace_is_over(cluster, lost, ranks):
    pool = running(cluster, deadlines=LONG)
    pool[lost].crash()
    state = pool.run_for(890)[ranks.replace("c", "")].state
    assert (pool.ranks, state.phase) == ("", "waiting")
    assert state.remedy == (
        "The spare c will take over after 15 min (deadlines.replace). "
        f"`hostprep job replace demo {lost}` does that now."
    )
    assert pool.until_on(ranks) < 40
    assert pool["c"].launches[-1].spec.env["HOSTPREP_NODE_RANK"] == str(ranks.index("c"))
    told = f"c took the rank of {lost}, since it had been gone for 15 min. The job has no spares ready"
    assert pool.run_for(60)["c"].webhook == [("replaced", told)]

    pool["c"].crash(), pool["c"].boot()
    pool.until_on(ranks)
    assert len(pool.run_for(60)["c"].webhook) == 1


@pytest.mark.parametrize("how", ["crash", "shut_down"])
def test_a_reboot_within_the_grace_replaces_nobody(cluster, how):
    pool = running(cluster)
    getattr(pool["a"], how)()
    pool.run_for(GRACE - 5)["a"].boot()
    assert (pool.run_for(3 * GRACE).ranks, replacements(pool["b"])) == ("ab", [])


def test_a_node_that_is_cut_off_ends_its_ranks_first_even_with_its_lifecycle_blocked(cluster):
    pool = running(cluster, deadlines={"replace": GRACE})
    pool["a"].clock.is_blocked = True
    pool.network.cut("a", "bc")
    assert pool.until(lambda: pool["a"].rank is None) < GRACE * 0.7
    pool.until_on("cb")
    pool.network.heal()
    pool.until(lambda: (pool["a"].state.cause, pool["a"].state.reason) == ("spare", ""))
    assert (pool["a"].state.step, pool["b"].state.failures_in_a_row) == (None, 0)


def test_a_node_that_was_cut_off_replaces_nobody_as_the_others_come_back_into_reach(cluster):
    pool = running(cluster)
    pool.network.cut("a", "bc"), pool.network.cut("b", "c")
    pool.run_for(5 * GRACE).network.heal()
    pool.network.cut("b", "ac")
    pool.run_for(8).network.heal()
    assert (pool.run_for(3 * GRACE).ranks, replacements(pool["a"])) == ("ab", [])


def test_bad_hardware_is_replaced_at_once_and_is_no_spare_until_it_is_repaired(cluster):
    pool = running(cluster, deadlines=LONG)
    pool["b"].faults.append(SICK), pool["b"].kill_job()
    assert pool.until_on("ac") < 60
    assert replacements(pool["a"]) == [("b", "c", "a GPU has errors (gpu.ecc)")]
    assert pool.run_for(30)["a"].state.spares == [{"host": "b", "problem": "a GPU has errors (gpu.ecc)"}]
    pool["b"].faults.clear()
    pool.until(lambda: pool["a"].state.spares == [{"host": "b", "problem": ""}])


@pytest.mark.parametrize(
    ("checks", "least", "most"),
    [(["job.gpus"], 60, 120), (["job.gpus", "gpu.driver"], 900, 1020), (["job.space"], 900, 1020)],
)
def test_what_waiting_may_cure_is_given_time(cluster, checks, least, most):
    pool = running(cluster, deadlines=LONG)
    pool["b"].faults += [Obstacle(check, "it fails", "") for check in checks]
    pool["b"].kill_job()
    assert least < pool.comes_to(lambda: pool.ranks == "ac", 2000) < most


def test_a_gpu_that_drops_out_twice_costs_the_rank_although_every_check_passes(cluster):
    def command(process):
        lost = fails("NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.", after=5)
        return (lost if process.spec.host == "b" else idles)(process)

    pool = cluster(command=command, deadlines=LONG, repairs=1)
    pool.until_on("ac")
    assert (len(pool["b"].launches), "failed 2 times in a row" in replacements(pool["a"])[0][2]) == (2, True)


def test_a_volume_that_all_hosts_lack_replaces_nobody(cluster):
    pool = running(cluster)
    for host in pool.hosts.values():
        host.volumes.outage = Outage("/shared", "/shared/runs", "the NFS server does not answer", "")
    pool.run_for(4 * GRACE)["c"].volumes.outage = None
    pool.run_for(6)
    pool["a"].volumes.outage = pool["b"].volumes.outage = None
    assert (pool.run_for(3 * GRACE).ranks, replacements(pool["a"])) == ("ab", [])


def test_a_host_that_has_lost_its_rank_twice_is_left_out(cluster):
    pool = running(cluster)
    for lost, ranks in (("a", "cb"), ("b", "ca"), ("a", "cb")):
        pool[lost].crash()
        pool.until_on(ranks)
        pool[lost].boot()
    pool.run_for(GRACE)["c"].crash()
    state = pool.run_for(5 * GRACE)["b"].state
    assert (pool.ranks, state.spares[0]["problem"]) == ("", "it is left out, having lost its rank twice")
    assert state.remedy.startswith("No spare is ready for it. If c will not be back, `hostprep job replace")


def test_a_bad_spare_is_told_of_once_and_is_passed_over(cluster):
    pool = running(cluster, 3, 2)
    pool["d"].faults.append(SICK)
    told = "the spare d is not ready: a GPU has errors (gpu.ecc). It has 1 spare ready"
    assert (pool.run_for(5 * GRACE)["a"].webhook, pool["b"].webhook) == ([("spare", told)], [])
    pool["b"].crash()
    pool.until_on("aec")


def test_two_nodes_that_are_lost_together_are_replaced_together(cluster):
    pool = running(cluster, 3, 2)
    pool["a"].crash(), pool["c"].crash()
    pool.until_on("dbe")
    assert pool["b"].assignment.number == 1


def test_a_spare_beyond_the_safe_number_takes_no_rank(cluster):
    pool = running(cluster, 2, 2)
    pool["c"].crash(), pool["a"].crash()
    assert pool.run_for(5 * GRACE).ranks == ""


def test_the_spare_of_one_node_tells_of_its_loss(cluster):
    pool = running(cluster, 1, 1)
    pool["a"].crash()
    told = "there is no answer from a. If that lasts, run `hostprep job replace demo a`"
    assert (pool.run_for(5 * GRACE).ranks, pool["b"].webhook) == ("", [("peer", told)])


def test_without_a_grace_only_bad_hardware_is_replaced(cluster):
    pool = running(cluster, deadlines={"replace": None, "peer": 20})
    pool["a"].crash()
    assert pool.run_for(2000).ranks == ""
    pool["a"].faults.append(SICK), pool["a"].boot()
    pool.until_on("cb")


@pytest.mark.parametrize(
    ("command", "end"),
    [
        (exits(after=20), ("finished", "")),
        (fails("CUDA out of memory"), ("stopped", "the job has failed on")),
    ],
)
def test_a_spare_ends_with_its_job(cluster, command, end):
    pool = cluster(command=command)
    pool.until(lambda: pool["c"].state.phase == end[0] and pool["c"].state.boot_id)
    assert (pool["c"].state.reason.startswith(end[1]), pool["c"].webhook, pool["c"].launches) == (
        True,
        [],
        [],
    )


def test_a_spare_does_not_begin_again_the_new_run_that_its_nodes_have_begun(cluster):
    pool = running(cluster, token="first from-step=0")
    for host in pool.hosts.values():
        Path(host.deployed.output_dir, "model.pt").touch()
    pool["a"].crash()
    pool.until_on("cb")
    told = pool["c"].launches[-1].channel.runtime_config().state
    assert (told.from_step, told.is_new_run, told.run_ids) == (None, True, pool["b"].state.run_ids)
    assert "aside" not in pool["c"].output


def test_a_spare_goes_back_to_the_step_that_its_nodes_have_yet_to_go_back_to(cluster):
    pool = running(cluster, token="first from-step=20")
    pool["a"].crash()
    pool.until_on("cb")
    assert [pool[name].launches[-1].channel.runtime_config().state.from_step for name in "cb"] == [20, 20]


def test_a_node_that_is_cut_off_ends_a_slow_copy_before_its_rank_is_given_away(cluster, monkeypatch):
    pool = running(cluster)
    first = pool["a"].clock
    monkeypatch.setattr(Lifecycle, "is_writing", property(lambda it: it._host.clock is first))
    pool.network.cut("a", "bc")
    assert pool.until(lambda: first.is_killed) < 0.9 * GRACE
    assert pool.ranks == ""


def test_the_launch_waits_for_a_node_that_is_cut_off_just_as_it_is_replaced(cluster, monkeypatch):
    pool, after = running(cluster), Assignment.after
    monkeypatch.setattr(Assignment, "after", lambda *told: (pool.network.cut("b", "ac"), after(*told))[1])
    pool.network.cut("b", "c")  # or it would give its rank away by itself
    pool["b"].volumes.outage = Outage("/data", "/data/runs", "/data does not answer", "")
    pool.until(lambda: pool["a"].spec.hosts == ["a", "c"])
    assert pool["b"].rank == 1
    pool.until_on("ac")


def test_a_spare_does_not_undo_a_stop(cluster):
    pool = running(cluster)
    pool["a"].ask_to_stop()
    assert pool.run_for(5 * GRACE).ranks == ""
    assert pool["b"].state.remedy.startswith("No spare undoes a stop.")


def test_a_first_node_that_may_have_the_only_checkpoint_is_waited_for(cluster, monkeypatch):
    facts = StateStore.run_facts
    monkeypatch.setattr(StateStore, "run_facts", lambda store: facts(store) | {"needs_first": True})
    pool = running(cluster)
    pool["a"].crash()
    assert pool.run_for(5 * GRACE).ranks == ""
    assert "only a may have the checkpoint" in pool["b"].state.remedy
    pool["a"].boot(), pool["b"].crash()
    pool.until_on("ac")


def test_a_spare_keeps_what_its_nodes_last_said(cluster):
    def seals(process):
        process.seal(4)
        yield from idles(process)

    pool = running(cluster, 1, 1, command=seals)
    assert pool["b"].state.of_nodes["heard"] == ["a"]
    pool["a"].crash()
    pool["b"].crash(), pool["b"].boot()
    told = pool.run_for(GRACE)["b"].state.of_nodes
    assert (told["heard"], Path(told["checkpoint"]).name) == ([], "checkpoint-4")


def test_a_node_that_returns_to_a_finished_job_raises_no_alarm_about_spares(cluster):
    pool = running(cluster, command=exits(after=2 * GRACE))
    pool["a"].crash()
    pool.until(lambda: pool["c"].state.phase == "finished")
    pool.run_for(20)["a"].boot()
    assert "spare" not in dict(pool.run_for(5 * GRACE)["a"].webhook)


@pytest.mark.parametrize(("before", "after"), [("", "b"), ("", "bcde"), ("b", ""), ("bc", "")])
def test_a_stop_still_counts_on_hosts_that_were_down_or_have_rebooted(cluster, before, after):
    pool = running(cluster, 3, 2)
    for name in before:
        pool[name].crash()
    pool["a"].ask_to_stop()
    pool.run_for(GRACE / 2)
    for name in before + after:
        pool[name].crash(), pool[name].boot()
    assert pool.run_for(5 * GRACE).ranks == ""


def test_a_stopped_first_node_is_what_the_others_wait_for(cluster):
    pool = running(cluster, 3, 2, deadlines=LONG)
    pool["a"].ask_to_stop()
    assert pool.run_for(100)["b"].state.reason == "waiting for a, which is stopped"


def test_a_node_that_reboots_meanwhile_tells_how_long_the_other_was_gone(cluster):
    pool = running(cluster, 3, 2)
    pool["a"].crash()
    pool.run_for(GRACE / 3)["b"].crash(), pool["b"].boot()
    pool.until_on("dbc")
    ((*_, reason),) = replacements(pool["b"])
    assert int(reason.removeprefix("it had been gone for ").removesuffix(" s")) >= GRACE
