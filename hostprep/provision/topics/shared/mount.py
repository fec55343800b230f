"""What is mounted at the shared folder: an export on a client, and part of the scratch volume on a server."""

import shlex
from collections.abc import Iterator

from hostprep.assets import mount_unit, render
from hostprep.config.schema import HostConfig
from hostprep.config.textfile import did_you_mean
from hostprep.errors import HostprepError
from hostprep.node.probe.shared import nfs_unreached, nfs_use
from hostprep.node.probe.storage import boot_mounts, mounts
from hostprep.node.system import nfs
from hostprep.protocol import paths
from hostprep.protocol.changes import key
from hostprep.provision.host import Host
from hostprep.provision.resources import EVERYTHING, CannotError, Item, Note, Resource, file, keys
from hostprep.provision.topics.mount_points import require_vacant
from hostprep.provision.topics.network import NAME_THE_NETWORK
from hostprep.provision.topics.shared import packages, server
from hostprep.provision.topics.shared.place import (
    bind_source,
    has_own_disk_instead,
    is_in_place,
    is_under,
    own_export,
    probed,
    settings,
    shared_in,
    unit_file,
)

RENEWAL = "shared folder"  # among the reloads
_RETRY_FILE = f"{paths.UNITS}/{nfs.RETRY}"
_READ_AHEAD = "hostprep-shared-read-ahead.service"
_READ_AHEAD_FILE = f"{paths.UNITS}/{_READ_AHEAD}"
_OPTIONS = (
    "hard",  # a save waits for a server that is away, and is never cut short
    "rsize=1048576,wsize=1048576",
    "lookupcache=positive,actimeo=3",  # a file that another node has made shows at once
    "noatime,nosuid,nodev",
    "retry=0,nofail,_netdev",  # the boot does not wait, and a service tries again
)
# Linux's server takes several connections. Not every filer does.
_CONNECTIONS = "nconnect=8"


def reads(config: HostConfig) -> list[str]:
    shared = shared_in(config)
    assert shared
    units = keys("enablement", mount_unit(shared.mount), nfs.RETRY)
    files = keys("file", unit_file(shared.mount), _RETRY_FILE, _READ_AHEAD_FILE)
    return [*files, key("mounted", shared.mount), *units]


def _someone_elses(host: Host) -> str | None:
    point = settings(host).mount
    if probed(host)["unit_source"]:
        return None
    if mount := host.snapshot[mounts].get(point):
        return f"{mount['source']} is already mounted there"
    if point in host.snapshot[boot_mounts]:
        return "/etc/fstab already has a line for it"
    return f"{unit_file(point)} mounts it" if host.snapshot.state("file", unit_file(point)) else None


def _require_vacant(host: Host) -> None:
    folder = probed(host)
    require_vacant(folder["mount"], folder["real_path"], folder["data"])


def _unit(host: Host, source: str, fstype: str, options: str, why: str) -> Iterator[Item]:
    """Not a line in fstab, whose readers look at every mount point and so hang with a dead server."""
    point, earlier = settings(host).mount, probed(host)["unit_source"]
    text = render(
        "hostprep-shared.mount.j2",
        description=nfs.DESCRIPTION,
        source=source,
        point=point,
        fstype=fstype,
        options=options,
    )
    yield file(unit_file(point), text, why, reloads=("systemd", RENEWAL))
    # Late, so that a server which refuses it costs the run nothing else.
    yield Resource("mounted", point, "mounted", why, "main" if source.startswith("/") else "job")
    if earlier not in (None, source):
        yield Note("warning", point, f"what it holds now stays at {earlier}, and is not copied to {source}")


def on_server(host: Host) -> Iterator[Item]:
    folder, source, scratch = probed(host), bind_source(host), host.config.storage.scratch
    point, mount = folder["mount"], host.snapshot[mounts].get(folder["mount"])
    if nfs.is_nfs(mount) and not folder["unit_source"]:
        raise CannotError(
            f"{_someone_elses(host)}, and an NFS mount cannot be served on",
            "Name that export as `source` in place of `server`.",
        )
    if nfs.is_nfs(mount):
        # Nothing is wanted, so the mount from the earlier server goes.
        yield Note("warning", point, f"what it holds now stays at {folder['unit_source']}, and is not copied")
    elif source and server.is_ready_to_bind(host):
        _require_vacant(host)
        yield from _bound(host, source, "the shared data belongs on the scratch volume")
    elif source:
        _require_vacant(host)
        volume = source.rpartition("/")[0]
        if not scratch or scratch.mount != volume:
            raise CannotError(f"its data is on {volume}, where nothing is mounted", "Mount that volume.")
        yield Note("deferred", point, f"it is served once {volume} is mounted", keeps=EVERYTHING)
    elif (absent := server.absent_below(host)) and not (scratch and scratch.mount == absent):
        raise CannotError(f"it belongs on {absent}, where nothing is mounted", "Mount that volume.")
    elif folder["real_path"] != point:
        _require_vacant(host)
    elif scratch and folder["data"] and not is_under(point, scratch.mount):
        move = shlex.join(["sudo", "mv", "-T", point, f"{scratch.mount}/shared"])
        reason = "it already holds data, so it stays where it is, and not on the scratch volume"
        yield Note("warning", point, reason, f"Stop the jobs, run `{move}` there, and apply again.")


def on_client(host: Host) -> Iterator[Item]:
    shared, folder = settings(host), probed(host)
    point, scratch = shared.mount, host.config.storage.scratch
    if has_own_disk_instead(host) and not folder["unit_source"]:
        raise CannotError(
            f"{host.snapshot[mounts][point]['source']}, a disk of this host's own, is mounted at {point}",
            "Choose another storage.shared.mount, or mount that disk elsewhere.",
        )
    if theirs := _someone_elses(host):
        remedy = "Make sure that it is the same folder as on the other nodes."
        yield Note("held", point, f"{theirs}, and is left as it is", remedy)
        return
    if exported := own_export(host):
        yield from _on_its_own_source(host, exported)
        return
    source = shared.source or _servers_export(host)
    _require_vacant(host)
    why = f"the folder that all nodes share, from {shared.server or nfs.host_of(source)}"
    yield from packages.installed(host, packages.CLIENT, why)
    mount = host.snapshot[mounts].get(point)
    is_mounted = mount is not None and nfs.is_from(mount, source)
    if mount and not is_mounted and folder["unit_source"] == source:
        yield Note("held", point, f"{mount['source']} has been mounted there instead", keeps=EVERYTHING)
        return
    if scratch and is_under(point, scratch.mount) and scratch.mount not in host.snapshot[mounts]:
        yield Note("deferred", point, f"it is mounted after {scratch.mount}", keeps=EVERYTHING)
        return
    if not (is_mounted and not folder["fault"]) and (obstacle := _obstacle(host, source)):
        yield obstacle
        return
    options = ",".join(_OPTIONS if shared.source else (*_OPTIONS, _CONNECTIONS))
    yield from _unit(host, source, "nfs" if shared.source else "nfs4", options, why)
    read_ahead = render(f"{_READ_AHEAD}.j2", unit=mount_unit(point), point=point)
    yield file(_READ_AHEAD_FILE, read_ahead, "checkpoints are read in long runs", reloads=("systemd",))
    why = "mounts it at boot, and tries again until the server answers"
    yield file(
        _RETRY_FILE, render(f"{nfs.RETRY}.j2", unit=mount_unit(point)), why, reloads=("systemd", RENEWAL)
    )
    yield Resource("enablement", nfs.RETRY, "enabled", why)
    if is_mounted and (fault := folder["fault"]):
        found = "stale" if fault["is_stale"] else f"without an answer from {shared.server or source}"
        yield Resource("reload", RENEWAL, "working", fault["message"], found=found)


def _on_its_own_source(host: Host, exported: str) -> Iterator[Item]:
    """A host that mounts itself over NFS can deadlock when memory is short."""
    point, use = settings(host).mount, host.snapshot[nfs_use]
    if not (use and any(is_under(exported, path) for path in use["their_exports"])):
        raise CannotError(
            f"its source is this host, which does not export {exported}",
            f"To have hostprep export it, give `server: {host.name}` in place of `source`.",
        )
    if exported != point:
        _require_vacant(host)
        yield from _bound(host, exported, "this host is its source, and does not mount itself over NFS")


def _bound(host: Host, source: str, why: str) -> Iterator[Item]:
    yield from _unit(host, source, "none", "bind,nofail", why)
    yield Resource("enablement", mount_unit(settings(host).mount), "enabled", why)


def _servers_export(host: Host) -> str:
    shared, cluster = settings(host), host.cluster
    name, listed = str(shared.server), host.overview.configs
    if not listed and not host.has_peers:
        raise CannotError(
            f"its server {name} is no known peer of this host",
            "Apply with the inventory, or name the export as `source`.",
        )
    if name not in (listed or cluster.members):
        remedy = "Name one of the hosts that hostprep prepares as storage.shared.server."
        raise CannotError(
            f"its server {name} is not in the inventory",
            did_you_mean(name, list(listed or cluster.members)) or remedy,
        )
    if name not in cluster.members:
        raise CannotError(
            f"its server {name} has network.cluster set to false, and so has no peers",
            "Name one of the peers as storage.shared.server.",
        )
    if listed and shared_in(listed[name]) != shared:
        raise CannotError(
            f"storage.shared differs on its server {name}", "Give it the same value for both hosts."
        )
    cluster.require_network()
    if cluster.no_network:
        raise CannotError(f"{cluster.no_network}, and NFS must not go over others", NAME_THE_NETWORK)
    if name not in cluster.peers:
        raise CannotError(f"its server {name} did not answer", "Apply again once it does.")
    address = cluster.peers[name]["address"]
    return f"[{address}]:{shared.mount}" if ":" in address else f"{address}:{shared.mount}"


def _obstacle(host: Host, source: str) -> Note | None:
    """Why a mount would be in vain now."""
    shared, overview = settings(host), host.overview
    address, name = nfs.host_of(source), shared.server
    if name and name in overview.snapshots and not _is_exported(host, name):
        if name in overview.selected:
            return Note("deferred", shared.mount, f"it is mounted once {name} exports it", keeps=EVERYTHING)
        reason = f"its server {name} does not export it to this host"
        return Note("error", shared.mount, reason, f"Apply to {name} as well.", EVERYTHING)
    if why := host.snapshot[nfs_unreached].get(address):
        reason = f"its server {name or address} does not answer on {address}, port {nfs.PORT}: {why}"
        remedy = "Bring it back, and see that no firewall is in the way."
        if name in overview.snapshots:
            remedy = f"`hostprep apply --only access` opens {name}'s firewall; see also the provider's."
        return Note("error", shared.mount, reason, remedy, EVERYTHING)
    if name and overview.configs and name not in overview.snapshots:
        reason = f"its server {name} did not answer"
        return Note("error", shared.mount, reason, "Apply again once it does.", EVERYTHING)
    return None


def _is_exported(host: Host, name: str) -> bool:
    own, point = host.cluster.peers.get(host.name), settings(host).mount
    theirs = Host(name, host.overview.configs[name], host.overview.snapshots[name], host.cluster)
    try:
        use = theirs.snapshot[nfs_use]
        is_listed = own and use and use["is_serving"] and own["address"] in use["exported"].get(point, ())
        return bool(is_listed) and is_in_place(theirs)
    except HostprepError:
        return False
