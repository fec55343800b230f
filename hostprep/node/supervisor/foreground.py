"""What `job run` becomes once the job is ready: the supervisor alone, without the controller's libraries."""

import os
import sys
import tempfile
from typing import NoReturn

from hostprep.errors import HostprepError
from hostprep.node.checks.launch_health import health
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


def _main(descriptor: str, token: str) -> int:
    with open(int(descriptor), "rb") as file:
        spec = JobSpec.loads(file.read(), "the job's description")
    try:
        return min(supervise(spec, token, health), 1)
    except HostprepError as error:
        print(f"error: {error.message}\n       {error.remedy}".rstrip(), file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.exit(_main(*sys.argv[1:]))
