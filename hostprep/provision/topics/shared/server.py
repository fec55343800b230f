"""The host that exports the shared folder."""

import re
from collections.abc import Iterator

from hostprep.assets import mount_unit, mount_units, render
from hostprep.config.schema import HostConfig
from hostprep.node.probe.shared import NfsUse, nfs_use
from hostprep.node.probe.storage import boot_mounts, lifetimes_in, mounts, nvme_disks
from hostprep.node.system import nfs
from hostprep.node.system.mounts import holding
from hostprep.protocol import paths
from hostprep.protocol.changes import key
from hostprep.provision.host import Host, service
from hostprep.provision.resources import EVERYTHING, CannotError, Item, Note, Resource, file, keys, unit_keys
from hostprep.provision.topics.network import NAME_THE_NETWORK
from hostprep.provision.topics.shared import packages
from hostprep.provision.topics.shared.ids import coming_ids
from hostprep.provision.topics.shared.place import (
    bind_source,
    is_in_place,
    is_under,
    probed,
    settings,
    shared_in,
)
from hostprep.wording import some_of

_CONFIGURATION = "/etc/nfs.conf.d/hostprep.conf"
_ORDER = f"{paths.UNITS}/{nfs.SERVER}.d/hostprep.conf"
_FLUSH = "hostprep-exports.service"
_FLUSH_FILE = f"{paths.UNITS}/{_FLUSH}"
_STATD, _RPCBIND = ["rpc-statd.service"], ["rpcbind.service", "rpcbind.socket"]


def _drop_in(unit: str) -> str:
    return f"{paths.UNITS}/{unit}.d/hostprep.conf"


def reads(config: HostConfig) -> list[str]:
    drop_ins = map(_drop_in, _STATD + _RPCBIND)
    return [*keys("file", _CONFIGURATION, _ORDER, *drop_ins), *_export_keys(config), *unit_keys(nfs.SERVER)]


def _export_keys(config: HostConfig) -> list[str]:
    shared = shared_in(config)
    assert shared
    return keys("file", nfs.EXPORTS, _FLUSH_FILE, *map(_drop_in, mount_units([shared.mount])))


def export(host: Host) -> Iterator[Item]:
    point, use = settings(host).mount, host.snapshot[nfs_use]
    if not (clients := _clients(host)):
        if unplaced := host.cluster.unplaced:
            reason = f"no address is known for {some_of(unplaced)}, which did not answer"
            yield Note("held", "the export", reason, "Apply again once it does.", EVERYTHING)
        else:
            yield Note("not_applicable", "the export", f"this host has no peers to share {point} with")
        return
    assert use
    yield from _their_exports(host, use)
    why = f"serves {point} to the peers"
    yield from packages.installed(host, packages.SERVER, why)
    yield from _version_4_only(host, use)
    yield from service(host, nfs.SERVER, why, comes_with=(key("package", packages.SERVER),))
    source = bind_source(host)
    order = render("nfs-server-order.conf.j2", folders=[point])
    yield file(_ORDER, order, "the server starts after the folder's volume", reloads=("systemd",))
    if not (is_ready_to_bind(host) if source else is_in_place(host)) or absent_below(host):
        reason = "it follows the volume that holds the folder"
        yield Note("deferred", "the export", reason, keeps=tuple(_export_keys(host.config)))
        return
    if volume := point if source else _volume_of(host):
        yield from _flush_after(mount_unit(volume))
    text = _exports_line(host, clients, volume)
    why = "to the peers' cluster addresses alone"
    yield file(nfs.EXPORTS, text, why, reloads=("exports",))
    written = host.snapshot.state("file", nfs.EXPORTS)
    is_loaded = set(clients) <= set(use["exported"].get(point, ()))
    if written and written["content"] == text and use["is_serving"] and not is_loaded:
        yield Resource("reload", "exports", "done", "the server has not loaded them", found="pending")


def _flush_after(volume: str) -> Iterator[Item]:
    why = "clients go on when the folder's volume is mounted late"
    yield file(_FLUSH_FILE, render(f"{_FLUSH}.j2", volume=volume), why, reloads=("systemd",))
    yield file(_drop_in(volume), render("exported-volume.conf.j2", unit=_FLUSH), why, reloads=("systemd",))


def is_ready_to_bind(host: Host) -> bool:
    source, table = bind_source(host), host.snapshot[mounts]
    if not source or nfs.is_nfs(table.get(settings(host).mount)):
        return False
    is_clear = not probed(host)["data"]
    return is_clear and source.rpartition("/")[0] in table


def absent_below(host: Host) -> str | None:
    """A volume of fstab's that should hold the folder, and is not mounted."""
    point, table = settings(host).mount, host.snapshot[mounts]
    return next((at for at in host.snapshot[boot_mounts] if is_under(point, at) and at not in table), None)


def _clients(host: Host) -> list[str]:
    if not host.config.network.cluster:
        raise CannotError(
            f"{host.name} is to serve it, but has network.cluster set to false and so has no peers",
            "Name one of the peers as storage.shared.server.",
        )
    if not host.has_peers:
        return []
    host.cluster.require_network()
    if host.cluster.no_network:
        raise CannotError(f"{host.cluster.no_network}, and NFS must not go over others", NAME_THE_NETWORK)
    return [peer["address"] for name, peer in host.cluster.peers.items() if name != host.name]


def _their_exports(host: Host, use: NfsUse) -> Iterator[Note]:
    point = settings(host).mount
    for path, clients in use["their_exports"].items():
        if path == point:
            raise CannotError(
                f"{point} is already in this host's own exports",
                "Remove that line. Or keep it, and name that export as `source` in place of `server`.",
            )
        if path != "/" and re.search(r"\bfsid=(0|root)\b", clients):
            raise CannotError(
                f"this host's export of {path} has fsid=0, which hides {point} from NFS 4 clients",
                "Remove that option, or name another storage.shared.server.",
            )
        if is_under(bind_source(host) or point, path):
            reason = f"this host's own export of {path} also gives it to {clients or 'everyone'}"
            yield Note("warning", point, reason, "Narrow that export, or choose another folder.")


def _version_4_only(host: Host, use: NfsUse) -> Iterator[Item]:
    """Only on a server that was nobody else's."""
    if use["their_exports"] and not host.snapshot.state("file", _CONFIGURATION):
        reason = f"it also exports {some_of(list(use['their_exports']), 3)}, so its versions and threads stay"
        yield Note("held", "the NFS server's settings", reason)
        return
    why = "NFS 4 only, with threads for many ranks"
    yield file(_CONFIGURATION, render("nfs.conf.j2"), why, stage="early", reloads=("nfs-server",))
    unneeded = _STATD + (_RPCBIND if packages.is_brought_by_us(host, packages.RPCBIND) else [])
    for unit in [] if use["may_mount_v3"] else unneeded:
        text = render("nfs-unneeded.conf.j2", configuration=_CONFIGURATION)
        yield file(_drop_in(unit), text, "only NFS 3 needs its ports", stage="early", reloads=("systemd",))


def _volume_of(host: Host) -> str | None:
    """The mount point without which the folder must not be exported."""
    table = host.snapshot[mounts]
    mount = holding(table, settings(host).mount)
    if not mount or mount["path"] == "/":
        return None
    # mountd knows a mount point by a change of device.
    outer = holding(table, mount["path"].rpartition("/")[0])
    return None if outer and outer["device"] == mount["device"] else mount["path"]


def _exports_line(host: Host, clients: list[str], volume: str | None) -> str:
    point = settings(host).mount
    # sync: what a client has flushed, such as a sealed checkpoint, survives a crash of the server.
    options = ["rw", "sync", "no_subtree_check", "root_squash"]
    if ids := coming_ids(host, host.config.training.user):
        # A peer's root could become that user anyway, and has to read a job's results to fetch them.
        options += [f"anonuid={ids.uid}", f"anongid={ids.gid}"]
    if volume:
        options.append("mountpoint" if volume == point else f"mountpoint={_escaped(volume)}")
    return render("exports.j2", folder=_escaped(point), clients=clients, options=",".join(options))


def _escaped(path: str) -> str:
    return re.sub(r'[\s\\"#]', lambda found: f"\\{ord(found[0]):03o}", path, flags=re.ASCII)


def must_not_be_lost(host: Host) -> Note:
    point, lifetimes = settings(host).mount, lifetimes_in(host.snapshot)
    folder, scratch = bind_source(host) or point, host.config.storage.scratch
    loss = lifetimes.loss_of(folder)
    if scratch and is_under(folder, scratch.mount) and scratch.mount not in host.snapshot[mounts]:
        fates = [lifetimes.found["disks"].get(disk["name"]) for disk in host.snapshot[nvme_disks]]
        loss = next(filter(None, fates), None)
    reason = f"{host.name} serves it, so {host.name} is the one node that must not be lost"
    if loss:
        remedy = "Never stop it, and give each job a checkpoints.copy_to in a bucket."
        return Note("warning", point, f"{reason}, nor even stopped: the folder is on {loss}", remedy)
    return Note("chosen", point, reason, "A job's checkpoints.copy_to keeps copies elsewhere.")
