"""What a supervisor would tell its ranks."""

from hostprep.protocol.job_spec import JobSpec
from hostprep.protocol.job_state import JobState
from hostprep.protocol.runtime_config import RuntimeConfig


def runtime_config(name, output_dir, copy_to=None, start_token="", **state):
    place = {"workdir": ".", "output_dir": output_dir, "state_dir": "", "hosts": ["a"], "copy_to": copy_to}
    job = JobSpec(name=name, command=[], env={}, python="python", files={}, **place)
    return RuntimeConfig(job, JobState("running", start_token, "", 0, **state))
