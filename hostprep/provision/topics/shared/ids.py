"""The training user's uid and gid, which are all that NFS knows of it."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import count
from typing import NamedTuple

from hostprep.errors import HostprepError
from hostprep.fleet.overview import Overview
from hostprep.node.probe.shared import taken_ids
from hostprep.node.probe.system import accounts
from hostprep.protocol.snapshot import Snapshot
from hostprep.provision.host import Host
from hostprep.provision.resources import Note
from hostprep.provision.topics.shared.place import is_left_out, shared_in

# Far above the ids that images and first logins take, so that a node which joins later has it free too.
_FIRST_ID = 20000


class Ids(NamedTuple):
    uid: int
    gid: int

    def __str__(self) -> str:
        return f"uid {self.uid} and gid {self.gid}"


def ids_on(snapshot: Snapshot, user: str) -> Ids | None:
    account = snapshot[accounts].get(user)
    return Ids(account["uid"], account["gids"][0]) if account else None


def _first_free(snapshots: list[Snapshot]) -> Ids:
    taken: set[int] = set()
    for snapshot in snapshots:
        with suppress(HostprepError):
            taken.update(snapshot[taken_ids]["uids"], snapshot[taken_ids]["gids"])
    free = next(number for number in count(_FIRST_ID) if number not in taken)
    return Ids(free, free)


@lru_cache(maxsize=4)
def _agreed(overview: Overview, user: str, server: str | None) -> tuple[Ids, str]:
    """Those that the server has, or else most nodes, with one that has them. Once, not for each host."""
    sharing = {
        name: snapshot for name, snapshot in overview.snapshots.items() if shared_in(overview.configs[name])
    }
    present: dict[str, Ids] = {}
    for name, snapshot in sharing.items():
        with suppress(HostprepError):
            present |= {name: ids} if (ids := ids_on(snapshot, user)) else {}
    if server and server in present:
        return present[server], server
    if not present:
        return _first_free(list(sharing.values())), ""
    usual = Counter(present.values()).most_common(1)[0][0]
    return usual, next(name for name, ids in present.items() if ids == usual)


def _wanted(host: Host, user: str) -> tuple[Ids, str] | None:
    if not (shared := shared_in(host.config)) or is_left_out(host):
        return None
    if not host.overview.snapshots:
        return ids_on(host.snapshot, user) or _first_free([host.snapshot]), ""
    return _agreed(host.overview, user, shared.server)


def _for_new_user(host: Host, user: str) -> tuple[int | None, int | None]:
    """An id that is taken here is left to useradd, and `differing_ids` says so."""
    if ids_on(host.snapshot, user) or not (wanted := _wanted(host, user)):
        return None, None
    ids, taken = wanted[0], host.snapshot[taken_ids]
    # Another's group would give the user that group's files.
    gid = taken["namesakes"].get(user, None if ids.gid in taken["gids"] else ids.gid)
    return None if ids.uid in taken["uids"] else ids.uid, gid


def commands_to_create(host: Host, user: str) -> list[list[str]]:
    """Empty where any ids will do."""
    uid, gid = _for_new_user(host, user)
    options = [f"--{name}={number}" for name, number in (("uid", uid), ("gid", gid)) if number is not None]
    group = [] if gid is None else [["groupadd", f"--gid={gid}", "--", user]]
    return [*group, ["useradd", "--create-home", *options, "--", user]] if options else []


def coming_ids(host: Host, user: str) -> Ids | None:
    """Those that it has or is about to get, if that is known."""
    uid, gid = _for_new_user(host, user) if host.config.training.enabled else (None, None)
    return ids_on(host.snapshot, user) if uid is None or gid is None else Ids(uid, gid)


def differing_ids(host: Host) -> Iterator[Note]:
    user = host.config.training.user
    if not (wanted := _wanted(host, user)) or coming_ids(host, user) == wanted[0]:
        return
    (ids, holder), own, taken = wanted, ids_on(host.snapshot, user), host.snapshot[taken_ids]
    in_the_way = [f"uid {ids.uid}"] if ids.uid in taken["uids"] and not (own and own.uid == ids.uid) else []
    if ids.gid in taken["gids"] and not (own and own.gid == ids.gid):
        in_the_way.append(f"gid {ids.gid}")
    why = "hostprep never renumbers a user or group"
    if in_the_way:
        why = f"another account has {' and '.join(in_the_way)} here"
    reason = f"it has {ids} on {holder or 'the other nodes'}, but {own or 'gets others'} here: {why}"
    first = "Renumber that account. Then stop" if in_the_way else "Stop"
    remedy = (
        f"Until they agree, it cannot use the others' files in the shared folder. {first} its jobs, run "
        f"`sudo groupmod -g {ids.gid} {user}; sudo usermod -u {ids.uid} {user}` there, and chown its files."
    )
    yield Note("warning", f"user {user}", reason, remedy)
