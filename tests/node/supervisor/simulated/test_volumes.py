"""A job whose volume goes away and returns."""

import shutil
from pathlib import Path

import pytest

from hostprep.node.jobs.volumes import Outage
from hostprep.node.supervisor import attempt
from hostprep.protocol.heartbeat import Heartbeat
from tests.node.supervisor.simulated.launcher import exits, fails, idles

SILENT = Outage("/shared", "/shared/out", "the NFS server filer does not answer", "Bring it back.")
UNMOUNTED = Outage("/data", "/data/out", "/data is not mounted", "Mount it.", is_unmounted=True)


def blocks_in_a_save(process):
    process.seal(4)
    yield 1
    process.channel.send(Heartbeat("training", step=8, activity="save", beats=1))
    yield 120
    process.seal(8)
    return 0


@pytest.mark.parametrize("token", ["first", "first force"])
def test_no_option_launches_a_job_without_its_volume_and_the_others_say_why_they_wait(members, token):
    first, second = members([exits()], [exits()], ignore_checks=["all"], retries=0)
    second.volumes.outage = UNMOUNTED
    shutil.rmtree(second.spec.output_dir)
    first.start(token)
    state = second.start(token).run_for(100).state
    assert (state.phase, state.cause, state.reason) == ("waiting", "volume", UNMOUNTED.reason)
    assert first.state.reason == "waiting for b, which is not ready (/data is not mounted)"
    assert (first.launches, Path(second.spec.output_dir).exists()) == ([], False)
    assert second.webhook == [("waiting", "volume")]

    second.volumes.outage = None
    assert [(member.wait().phase, member.causes) for member in (first, second)] == [("finished", [])] * 2


def test_ranks_that_block_on_a_dead_server_are_no_hang_on_any_node(started):
    first, second = started([blocks_in_a_save], [blocks_in_a_save], deadlines={"save": 30}, retries=0)
    second.until_launched().run_for(5).volumes.outage = SILENT
    assert second.run_for(100).state.reason == SILENT.reason
    assert (first.state.phase, first.state.reason) == ("waiting", f"waiting for b, where {SILENT.reason}")

    second.volumes.outage = None
    assert [member.run_for(5).state.phase for member in (first, second)] == ["running"] * 2
    assert [(member.wait().phase, len(member.launches)) for member in (first, second)] == [
        ("finished", 1)
    ] * 2


def test_a_hang_that_outlasts_the_outage_is_still_one(alone, monkeypatch):
    monkeypatch.setattr(attempt, "_RECOVERY_SECONDS", 10)
    member = alone(blocks_in_a_save, deadlines={"save": 30}, retries=0).until_launched()
    member.run_for(5).volumes.outage = SILENT
    member.run_for(60).volumes.outage = None
    assert member.wait().cause == "hang"


@pytest.mark.parametrize("error", ["OSError: [Errno 116] Stale file handle", "ValueError: anything"])
def test_ranks_that_die_of_it_are_launched_again_for_free_once_it_is_back(started, error):
    timeout = "Watchdog caught collective operation timeout"
    pair = started([fails(timeout, after=40), exits()], [fails(error, after=20), exits()], retries=0)
    pair[1].until_launched().run_for(5).volumes.outage = SILENT
    assert [member.run_for(100).state.phase for member in pair] == ["waiting"] * 2
    assert [len(member.launches) for member in pair] == [1, 1]

    pair[1].volumes.outage = None
    assert [(member.wait().phase, member.causes) for member in pair] == [("finished", ["volume"])] * 2


def test_ranks_do_not_go_on_over_an_empty_mount_point(alone):
    member = alone(idles, exits(), retries=0).until_launched()
    member.volumes.outage = UNMOUNTED
    assert member.run_for(2).launches[0].ended
    member.volumes.outage = None
    assert (member.wait().phase, member.causes) == ("finished", ["volume"])


def test_a_set_up_that_fails_for_it_is_repeated(alone):
    member = alone(fails(after=10), exits(), setup=["true"]).until_launched()
    member.volumes.outage = SILENT
    member.run_for(30).volumes.outage = None
    assert (member.wait().phase, len(member.launches)) == ("finished", 3)


def seals(process):
    process.seal(4)
    yield from idles(process)


def saves_by_itself(process):
    Path(process.spec.output_dir, "model.pt").write_text("weights")
    yield 1
    return 1


@pytest.mark.parametrize(("command", "resumes_itself"), [(seals, False), (saves_by_itself, True)])
def test_a_volume_that_comes_back_empty_is_no_fresh_start(alone, command, resumes_itself):
    member = alone(command, idles, resumes_itself=resumes_itself).until_launched(1 + resumes_itself)
    member.run_for(5).volumes.outage = UNMOUNTED
    shutil.rmtree(member.run_for(5).spec.output_dir)
    member.volumes.outage = None
    assert (member.wait().phase, member.state.cause) == ("failed", "no-checkpoint")
    assert member.start("second").wait().cause == "no-checkpoint"
    assert len(member.launches) == 1 + resumes_itself
    member.start("third from-step=0").until_launched(2 + resumes_itself)
