"""What `job run` becomes once the job is ready: the supervisor alone, without the controller's libraries."""

import os
import sys
import tempfile
from typing import NoReturn

from hostprep.errors import HostprepError
from hostprep.node.supervisor import supervise
from hostprep.protocol.job_spec import JobSpec


def become_supervisor(spec: JobSpec, token: str) -> NoReturn:
    with tempfile.TemporaryFile() as file:
        file.write(spec.dumps().encode())
        file.seek(0)
        os.set_inheritable(file.fileno(), True)
        sys.stdout.flush()
        # -P keeps the current folder's modules out of it.
        os.execv(sys.executable, [sys.executable, "-P", "-m", __name__, str(file.fileno()), token])


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    with open(int(sys.argv[1]), "rb") as handed:
        described = JobSpec.loads(handed.read(), "the job's description")
    try:
        sys.exit(min(supervise(described, sys.argv[2]), 1))
    except HostprepError as error:
        sys.exit(f"error: {error.message}\n       {error.remedy}".rstrip())
