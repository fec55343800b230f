"""Giving root's rights up for a user's."""

import os
import pwd
from collections.abc import Sequence

from hostprep.errors import HostprepError


def become(user: pwd.struct_passwd, more_groups: Sequence[int] = ()) -> None:
    """For good, so it is for a child process or for the last thing that a request does."""
    if user.pw_uid == os.geteuid():
        return
    if os.geteuid() != 0:
        remedy = f"Log in as {user.pw_name}, or as a user who has sudo."
        raise HostprepError(f"only root and {user.pw_name} may do this", remedy)
    os.setgroups([*os.getgrouplist(user.pw_name, user.pw_gid), *more_groups])
    os.setgid(user.pw_gid)
    os.setuid(user.pw_uid)
