"""The distribution's NFS packages, without the services for NFS 3 that they would open to everyone."""

from collections.abc import Iterator

from hostprep.assets import render
from hostprep.node.system import nfs
from hostprep.protocol.changes import key
from hostprep.provision.host import Host
from hostprep.provision.resources import Resource, file, keys, package

CLIENT, SERVER, RPCBIND = "nfs-common", "nfs-kernel-server", "rpcbind"
_UNITS = {RPCBIND: ["rpcbind.service", "rpcbind.socket"], SERVER: [nfs.SERVER]}


def _preset(name: str) -> str:
    return f"/etc/systemd/system-preset/10-hostprep-{name}.preset"


READS = [*keys("package", CLIENT, *_UNITS), *keys("file", *map(_preset, _UNITS))]


def is_brought_by_us(host: Host, name: str) -> bool:
    return not host.has(name) or host.snapshot.state_of(key("file", _preset(name))) is not None


def installed(host: Host, name: str, why: str) -> Iterator[Resource]:
    """A preset comes first, or the packages would switch themselves on, and stay so after a rollback."""
    for each in (RPCBIND, SERVER) if name == SERVER else (RPCBIND,):
        if is_brought_by_us(host, each):
            text = render("exporters.preset.j2", units=_UNITS[each])
            yield file(_preset(each), text, f"{each} does not switch itself on", stage="early")
    yield package(name, why)
