"""The folders that a job's start closes to other users."""

import getpass
import grp
import os

import pytest

from hostprep.jobs.file.loading import load_job
from hostprep.jobs.targets.systemd.deployment import Deployment
from hostprep.jobs.targets.systemd.starting import job_part
from hostprep.provision.planner import plan_host
from tests.provision.plans import wanted

USER = getpass.getuser()


@pytest.mark.parametrize(
    ("output_dir", "file_system", "is_closed"),
    [("/data/runs/demo", "ext4", True), ("/data/runs/demo", "nfs4", False), ("/data/team", "ext4", False)],
)
def test_an_existing_output_folder_is_closed_only_if_it_is_the_jobs_own(
    machine, tmp_path, output_dir, file_system, is_closed
):
    (tmp_path / "job.yaml").write_text(
        f"name: demo\ncommand: ['true']\npython: /bin/python3\nuser: {USER}\noutput_dir: {output_dir}"
    )
    machine.put({"/bin/python3": "", f"{output_dir}/result": ""})
    machine.put({"/proc/self/mountinfo": f"1 0 8:1 / / rw - {file_system} /dev/sda1 rw\n"})
    machine.path(output_dir).chmod(0o755)
    parts = [job_part(Deployment(load_job(tmp_path / "job.yaml"), b"", b"", "start", "1"), ["node1"], [])]

    folders = wanted(plan_host(machine.host("", parts), parts), "directory")

    closed = "0750" if grp.getgrgid(os.getgid()).gr_name == USER else "0700"
    assert folders["/data/jobs/demo"]["mode"] == closed
    assert folders.get(output_dir, {}).get("mode") == (closed if is_closed else None)
