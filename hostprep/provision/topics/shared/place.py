"""Where the shared folder lies on one host."""

import posixpath
from collections.abc import Collection

from hostprep.assets import mount_unit
from hostprep.config.schema import HostConfig
from hostprep.config.storage import Shared
from hostprep.fleet.fleet import Fleet
from hostprep.node.probe.network import addresses
from hostprep.node.probe.records import applied
from hostprep.node.probe.shared import SharedFolder, shared_folder
from hostprep.node.probe.storage import boot_mounts, mounts
from hostprep.node.probe.system import system
from hostprep.node.system import nfs
from hostprep.node.system.mounts import is_own_disk
from hostprep.protocol import paths
from hostprep.protocol.snapshot import NotReadError
from hostprep.provision.host import Host


def shared_in(config: HostConfig) -> Shared | None:
    return config.storage.shared if config.storage.enabled else None


def clients_of(fleet: Fleet, servers: Collection[str]) -> set[str]:
    """The chosen hosts on which a change to these can show."""
    mounted = {name: shared_in(fleet.inventory.hosts[name].config) for name in fleet.selected}
    return {name for name, shared in mounted.items() if shared and shared.server in servers}


def settings(host: Host) -> Shared:
    shared = shared_in(host.config)
    assert shared
    return shared


def unit_file(point: str) -> str:
    return f"{paths.UNITS}/{mount_unit(point)}"


def is_under(path: str, point: str) -> bool:
    return f"{path}/".startswith(f"{point.rstrip('/')}/")


def is_server(host: Host) -> bool:
    server = settings(host).server
    if server == host.name or not host.is_local or host.has_peers:
        return server == host.name
    # Without an inventory a host is "localhost".
    last = host.snapshot[applied]
    return server in (host.snapshot[system]["hostname"], last["name"] if last else host.name)


def own_export(host: Host) -> str | None:
    """The folder that `source` names, where that is on this very host."""
    if not (source := settings(host).source):
        return None
    own = {host.name, host.snapshot[system]["hostname"]}
    own |= {each["address"].partition("/")[0] for each in host.snapshot[addresses]}
    return (
        posixpath.normpath(f"/{source.partition(':/')[2].lstrip('/')}")
        if nfs.host_of(source) in own
        else None
    )


def is_left_out(host: Host) -> bool:
    """It is nobody's peer, so the server does not let it in."""
    return bool(settings(host).server) and not (host.config.network.cluster or is_server(host))


def probed(host: Host) -> SharedFolder:
    folder = host.snapshot[shared_folder]
    if folder is None or folder["mount"] != settings(host).mount:
        raise NotReadError("the shared folder was not read", "Save the snapshot with this configuration.")
    return folder


def bind_source(host: Host) -> str | None:
    """The folder on the server's scratch volume that is mounted as the shared folder, if one is to be."""
    point, scratch = settings(host).mount, host.config.storage.scratch
    try:
        ours, data = probed(host)["unit_source"], probed(host)["data"]
    except NotReadError:
        ours = data = None
    if ours and ours.startswith("/"):
        return ours  # the data is there, whatever has become of storage.scratch
    is_taken = not ours and (data or point in host.snapshot[mounts] or point in host.snapshot[boot_mounts])
    if not scratch or is_taken or is_under(point, scratch.mount):
        return None
    return f"{scratch.mount}/shared"


def is_mount_point(host: Host) -> bool:
    """Whether the folder is there only while something is mounted on it. On a server it may be plain."""
    point = settings(host).mount
    if point in host.snapshot[boot_mounts]:
        return True
    if host.snapshot[system]["container"] or is_left_out(host) or own_export(host) == point:
        return point in host.snapshot[mounts]
    if not is_server(host):
        return True
    mount = host.snapshot[mounts].get(point)
    return bool(bind_source(host) or (mount and not nfs.is_nfs(mount)))


def has_own_disk_instead(host: Host) -> bool:
    """A container cannot tell, since its runtime may give several nodes one folder of their host's."""
    if not is_own_disk(host.snapshot[mounts].get(settings(host).mount)) or host.snapshot[system]["container"]:
        return False
    return not (is_server(host) or is_left_out(host) or own_export(host))


def is_in_place(host: Host) -> bool:
    """Whether what is written under it now ends up in the shared folder."""
    point, scratch, table = settings(host).mount, host.config.storage.scratch, host.snapshot[mounts]
    if host.snapshot[system]["container"]:
        return True
    if (is_server(host) and nfs.is_nfs(table.get(point))) or has_own_disk_instead(host):
        return False
    if scratch and is_under(point, scratch.mount) and scratch.mount not in table:
        return False
    return point in table or not is_mount_point(host)
