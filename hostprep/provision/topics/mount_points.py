"""What a folder must be like before hostprep mounts something on it."""

import shlex

from hostprep.provision.resources import CannotError


def require_vacant(point: str, real_path: str, data: str | None) -> None:
    if real_path != point:
        raise CannotError(f"{point} is a link to {real_path}", "Name a real folder as its `mount`.")
    if data:
        aside = shlex.join(["sudo", "mv", point, f"{point}.old"])
        raise CannotError(
            f"{point} holds data, such as {data}, which a mount would hide",
            f"Stop the jobs, run `{aside}` there, apply again, and move back what you need.",
        )
