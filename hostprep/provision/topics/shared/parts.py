"""The shared folder's parts: the export, the mount, and the folders in it."""

from collections.abc import Iterator

from hostprep.config.schema import HostConfig
from hostprep.errors import UnsupportedError
from hostprep.node.probe import shared as probe
from hostprep.node.probe.storage import mounts
from hostprep.node.probe.system import accounts, system
from hostprep.protocol.changes import key
from hostprep.provision.host import Host, Part
from hostprep.provision.resources import Item, Note, Resource, keys, root_folder
from hostprep.provision.topics.shared import mount, packages, server
from hostprep.provision.topics.shared.ids import differing_ids
from hostprep.provision.topics.shared.place import (
    bind_source,
    has_own_disk_instead,
    is_in_place,
    is_left_out,
    is_server,
    own_export,
    probed,
    settings,
    shared_in,
)
from hostprep.provision.topics.training import folder_for, user_resource


def _is_enabled(config: HostConfig) -> bool:
    return shared_in(config) is not None


def _reads(config: HostConfig) -> list[str]:
    shared, scratch = shared_in(config), config.storage.scratch
    assert shared
    tops = [shared.mount, *([f"{scratch.mount}/shared"] if scratch else [])]
    return [
        key(probe.FOLDER, shared.mount),
        key(probe.ORIGIN, str(shared.server or shared.source)),
        key("user", config.training.user),
        *keys("directory", *tops, *(f"{top}/runs" for top in tops)),
        *packages.READS,
    ]


def _cannot_mount(host: Host) -> bool:
    return bool(host.snapshot[system]["container"]) or not host.snapshot[system]["systemd"]


def _export(host: Host) -> Iterator[Item]:
    if not is_server(host):
        return
    if _cannot_mount(host):
        raise UnsupportedError("a container cannot serve NFS")
    yield from server.export(host)
    if host.has_peers:
        yield server.must_not_be_lost(host)


def _mount(host: Host) -> Iterator[Item]:
    point = settings(host).mount
    if is_left_out(host):
        yield Note("not_applicable", point, "this host has network.cluster set to false, and is no peer")
    elif _cannot_mount(host):
        if not (is_server(host) or point in host.snapshot[mounts]):
            raise UnsupportedError("a container cannot mount NFS; its runtime has to bring the folder")
    else:
        yield from mount.on_server(host) if is_server(host) else mount.on_client(host)


def _folders(host: Host) -> Iterator[Item]:
    """A server makes them for its clients. Of an existing export, any node may."""
    shared, user = settings(host), host.config.training.user
    has_user = host.config.training.enabled or user in host.snapshot[accounts]
    if has_user:
        yield from differing_ids(host)
    is_serving = is_server(host) and not _cannot_mount(host)
    source = bind_source(host) if is_serving else None
    if source and not host.config.storage.scratch:
        source = None  # the probe has looked only at the mount point
    if is_serving:
        is_ready = server.is_ready_to_bind(host) if source else is_in_place(host)
        is_ready = is_ready and not server.absent_below(host)
    else:
        is_theirs = bool(shared.source) or not probed(host)["unit_source"]
        is_there = shared.mount in host.snapshot[mounts] or own_export(host) == shared.mount
        is_ready = is_theirs and is_there and not (probed(host)["fault"] or has_own_disk_instead(host))
    if not is_ready:
        return
    top, why = source or shared.mount, "the folder that all nodes share"
    if host.config.training.enabled:
        yield user_resource(host, user)
    if is_serving and has_user and isinstance(folder := folder_for(host, top, user, why), Resource):
        yield folder
    elif is_serving and host.snapshot.state("directory", top) is None:
        yield root_folder(top, why)
    if has_user:
        yield folder_for(host, f"{top}/runs", user, "for the output of jobs on several nodes")


PARTS = [
    Part("storage.shared.folders", _is_enabled, _reads, _folders, subject="the shared folder"),
    Part(
        "storage.shared.mount",
        _is_enabled,
        lambda config: [*_reads(config), *mount.reads(config)],
        _mount,
        subject="the shared folder",
    ),
    Part(
        "storage.shared.export",
        _is_enabled,
        lambda config: [*_reads(config), *server.reads(config)],
        _export,
        subject="the shared folder's export",
    ),
]
