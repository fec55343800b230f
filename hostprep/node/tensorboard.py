"""TensorBoard from a job's own environment, on this node's loopback, for as long as the controller stays."""

import grp
import os
import pwd
import re
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

from hostprep.errors import HostprepError
from hostprep.node.jobs.status import require_readable, spec_of, status, user_of
from hostprep.node.system.controller import wait_for_controller
from hostprep.node.system.machine import ENVIRONMENT, Machine
from hostprep.node.system.users import become
from hostprep.protocol.job_spec import JobSpec
from hostprep.protocol.paths import JobPaths
from hostprep.protocol.requests import REFRESH_SECONDS

_ADDRESS = re.compile(r"TensorBoard \S+ at http://127\.0\.0\.1:(\d+)")
# Its data server takes a second port, and does not end with it.
_OPTIONS = ("--host=127.0.0.1", "--port=0", "--load_fast=false")
_END_SECONDS = 10


class Serving(TypedDict):
    port: int | None  # None while it starts


def serve_tensorboard(machine: Machine, name: str) -> Iterator[Serving]:
    require_readable(machine, name)
    if (spec := spec_of(machine, name)) is None:
        raise HostprepError(f"job {name} is not installed")
    user, folders = user_of(machine, name), _folders(spec, status(machine, name)["folders"])
    # By its unit, since the job's user can rewrite its description.
    has_docker = "SupplementaryGroups=docker" in machine.lines(JobPaths(name).unit_file)
    become(user, [group.gr_gid for group in grp.getgrall() if has_docker and group.gr_name == "docker"])
    yield from _serve(spec, user, folders)


def _folders(spec: JobSpec, of_checkpoints: list[str]) -> dict[str, str]:
    """A Trainer logs to its own folder, and other scripts to the one that they run in."""
    named = {"output": spec.output_dir, "workdir": spec.workdir}
    named |= {f"{Path(folder).name}-{number}": folder for number, folder in enumerate(of_checkpoints, 1)}
    tops: dict[str, str] = {}
    for label, folder in sorted(named.items(), key=lambda item: len(item[1])):
        if not any(Path(folder).is_relative_to(top) for top in tops.values()):
            tops[label] = folder
    return tops


def _serve(spec: JobSpec, user: pwd.struct_passwd, folders: dict[str, str]) -> Iterator[Serving]:
    with tempfile.TemporaryDirectory(prefix="hostprep-tensorboard-") as links:
        os.chmod(links, 0o755)
        for label, folder in folders.items():
            Path(links, label).symlink_to(folder)
        command = [_python(spec), "-m", "tensorboard.main", f"--logdir={links}", *_OPTIONS]
        if spec.image:
            shown = [links, spec.state_dir, *filter(os.path.isdir, folders.values())]
            command = [*_in_container(spec.image, user, shown, command[0]), *command[1:]]
        with subprocess.Popen(
            command,
            cwd=links,
            env=ENVIRONMENT | {"HOME": user.pw_dir},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        ) as server:
            try:
                yield from _watch(server)
            finally:
                server.send_signal(signal.SIGTERM)
                with suppress(subprocess.TimeoutExpired):
                    server.wait(_END_SECONDS)
                server.kill()


def _python(spec: JobSpec) -> str:
    """What a set-up has installed is in an environment of the job's own."""
    own = Path(spec.state_dir, "setup-env", "bin/python")
    return str(own) if spec.setup and os.path.lexists(own) else spec.python


def _in_container(image: str, user: pwd.struct_passwd, folders: list[str], python: str) -> list[str]:
    options = ["--rm", "--init", "--network=host", f"--user={user.pw_uid}:{user.pw_gid}", "--env=HOME=/tmp"]
    mounts = [f"--volume={folder}:{folder}:ro" for folder in folders]
    return ["docker", "run", *options, *mounts, f"--entrypoint={python}", "--", image]


def _watch(server: "subprocess.Popen[bytes]") -> Iterator[Serving]:
    assert server.stdout is not None
    pipe, said, port = server.stdout.fileno(), "", None
    while (ready := wait_for_controller(REFRESH_SECONDS, [pipe])) is not None:
        chunk = os.read(pipe, 2**16) if ready else b""
        said = (said + chunk.decode(errors="replace"))[-4000:]
        if ready and not chunk:
            if "No module named 'tensorboard'" in said:
                remedy = "Add tensorboard to the job's `requirements`, or install it in its environment."
                raise HostprepError("the job's environment has no tensorboard", remedy)
            raise HostprepError("TensorBoard has ended: " + "\n".join(said.strip().splitlines()[-3:]))
        if port is None and (found := _ADDRESS.search(said)):
            port = int(found[1])
        yield Serving(port=port)
