"""A job's resources on its node, and what each command does to them, through the in-process transport."""

import json
import tarfile
from dataclasses import fields

import pytest

from hostprep.errors import InputError
from hostprep.fleet.transport import base
from hostprep.jobs import control
from hostprep.protocol.channel import Channel
from hostprep.protocol.job_options import CheckpointOptions, JobOptions
from hostprep.protocol.job_spec import JobSpec
from hostprep.protocol.job_state import JobState
from hostprep.protocol.paths import JobPaths
from hostprep.protocol.progress import PROGRESS_FIELDS
from hostprep.protocol.runtime_config import RuntimeConfig
from tests.stand_ins.fleet import USER, reasons

JOB = JobPaths("demo")


def test_a_start_brings_the_code_the_secrets_and_the_unit(fleet, monkeypatch):
    monkeypatch.setenv("TOKEN", "s3cret")
    fleet.write_job("secrets: TOKEN").with_name("train.py").write_text("print(1)")
    report, node = fleet.start()["node1"], fleet["node1"]

    with tarfile.open(node.path(JOB.code)) as code:
        assert code.extractfile("train.py").read() == b"print(1)"
    assert json.loads(node.text(JOB.secrets)) == {"TOKEN": "s3cret"}
    assert "s3cret" not in repr(report)
    assert f"User={USER}" in node.lines(JOB.unit_file)
    assert (JOB.unit in node.enabled, node.events) == (True, ["start demo"])


def test_every_option_reaches_the_runtime_as_it_was_written(fleet, tmp_path):
    fleet.write_job("retries: 5\nstop_timeout: 2m\ndiverged_after: off\ncheckpoints: {keep: 4}")
    fleet.start()
    channel, stored = Channel(tmp_path), fleet["node1"].text(JOB.spec)
    channel.open(RuntimeConfig(JobSpec.loads(stored, "job.json"), JobState("running", "", "", 0)))

    job = channel.runtime_config().job
    assert (job.retries, job.stop_timeout, job.diverged_after, job.keep) == (5, 120, None, 4)
    assert {key.name for key in (*fields(JobOptions), *fields(CheckpointOptions))} <= json.loads(
        stored
    ).keys()


def test_every_figure_of_progress_reaches_the_status(fleet):
    fleet.write_job()
    fleet.start()
    progress = {name: number for number, name in enumerate(PROGRESS_FIELDS, start=1)}
    fleet["node1"].set_state("demo", "running", **progress)
    with fleet.command("job status") as hosts:
        assert control.statuses(hosts, "demo")["node1"]["demo"].items() >= progress.items()


def test_a_missing_secret_stops_a_restart_before_the_job_is_stopped(fleet, monkeypatch):
    fleet.write_job()
    fleet.start()
    monkeypatch.delenv("TOKEN", raising=False)
    fleet.write_job("secrets: TOKEN")
    with pytest.raises(InputError, match="the secret TOKEN is not set"):
        fleet.start("restart")
    assert fleet["node1"].events == ["start demo"]


def test_apply_starts_a_job_once_and_never_restarts_it(fleet):
    fleet.configure(f"jobs: [{fleet.write_job()}]")
    assert fleet.apply("job")["node1"].status == "changed"
    assert fleet.apply("job")["node1"].status == "unchanged"

    fleet.write_job("retries: 9")
    assert reasons(fleet.apply("job")["node1"], "held") == [
        "it is running, and its files have changed since its start"
    ]
    fleet.write_job()
    fleet.stop()
    assert reasons(fleet.apply("job")["node1"], "held") == ["it is stopped, and apply never restarts a job"]
    assert fleet["node1"].events == ["start demo", "stop demo"]


def test_apply_restores_a_unit_that_a_hand_has_edited(fleet):
    fleet.write_job()
    fleet.start()
    unit = fleet["node1"].text(JOB.unit_file)
    fleet["node1"].put({JOB.unit_file: "edited"})
    fleet.apply("job")
    assert (fleet["node1"].text(JOB.unit_file), fleet["node1"].events) == (unit, ["start demo"])


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("user: nobody-here", "there is no user nobody-here on this host"),
        ("output_dir: /data/runs/demo", "job demo is writing to /data/runs/demo"),
    ],
)
def test_a_job_that_cannot_run_gets_nothing_but_the_reason(fleet, text, said):
    fleet.write_job()
    fleet.start()
    fleet.write_job(text, name="other")
    report = fleet.start()["node1"]
    assert (reasons(report, "error"), report.made) == ([said], [])


def test_a_removal_takes_the_unit_and_the_code_and_leaves_the_outputs(fleet):
    fleet.write_job()
    fleet.start()
    fleet["node1"].put({"/data/runs/demo/model": "weights"})
    fleet.stop(remove=True)
    assert not any(map(fleet["node1"].exists, (JOB.unit_file, JOB.code, JOB.spec)))
    assert (fleet["node1"].text("/data/runs/demo/model"), fleet.states()) == ("weights", {})


def test_a_followed_log_goes_on_after_a_silence_and_ends_with_the_job(fleet, monkeypatch):
    fleet.write_job()
    fleet.start()
    node = fleet["node1"]
    node.journal.append("one")
    monkeypatch.setattr(base, "REFRESH_SECONDS", 0)
    lines, losses = [], []

    def come_back(host, failure):
        losses.append(host)
        node.journal.append("two")
        node.is_up = True

    with fleet.command("job logs") as hosts:
        for host, said in control.followed_lines(hosts, "demo", ["node1"], 100, come_back):
            lines += [(host, line) for line in said]
            if said == ["one"]:
                node.is_up = False
            elif said == ["two"]:
                fleet.stop(remove=True)
    assert losses == ["node1"]
    assert (lines, hosts.failures) == ([("node1", "one"), ("node1", "two")], {})
