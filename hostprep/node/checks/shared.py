"""The shared folder, on its server and on the nodes that mount it."""

from pathlib import PurePosixPath

from hostprep.errors import UnsupportedError
from hostprep.node.checks.check_policy import CheckPolicy
from hostprep.node.checks.findings import Verdict
from hostprep.node.probe.records import applied
from hostprep.node.probe.shared import (
    NfsUse,
    SharedFolder,
    last_applied,
    nfs_unreached,
    nfs_use,
    shared_folder,
)
from hostprep.node.probe.storage import boot_mounts, mounts
from hostprep.node.probe.system import system
from hostprep.node.system import nfs
from hostprep.node.system.mounts import holding, is_own_disk
from hostprep.node.writer.applied import Applied
from hostprep.protocol.snapshot import Snapshot
from hostprep.wording import counted, some_of

_APPLY = "hostprep apply --only storage"


def is_working(snapshot: Snapshot, policy: CheckPolicy) -> Verdict:
    """The shared folder is mounted and answers, and its server exports it to every peer."""
    last = snapshot[applied]
    if not (last and last_applied(last) and (folder := snapshot[shared_folder])):
        raise UnsupportedError("no shared folder has been applied")
    is_mounted = folder["mount"] in snapshot[mounts]
    if snapshot[system]["container"] and not is_mounted:
        raise UnsupportedError("a container can neither mount nor export a shared folder")
    if folder["origin"] == last["name"]:
        return _on_server(snapshot, folder, last)
    use = snapshot[nfs_use]
    if ":/" in folder["origin"] and not is_mounted and use and folder["mount"] in use["their_exports"]:
        raise UnsupportedError("this host exports the folder by itself")
    mount = snapshot[mounts].get(folder["mount"])
    is_local = is_own_disk(mount) and not snapshot[system]["container"]
    if not (":/" in folder["origin"] or last["peers"] or (is_mounted and not is_local)):
        raise UnsupportedError("this host has no peers to share a folder with")
    if mount and is_local and not _is_its_source(folder, use):
        summary = f"{folder['mount']} is on {mount['source']}, a disk of this host's own, and is not shared"
        return Verdict("fail", summary, [], "hostprep plan --only storage")
    return _on_client(snapshot, folder)


def _is_its_source(folder: SharedFolder, use: NfsUse | None) -> bool:
    _, is_source, path = folder["origin"].partition(":/")
    exports = use["their_exports"] if use and is_source else {}
    return any(PurePosixPath("/", path.lstrip("/")).is_relative_to(export) for export in exports)


def _on_client(snapshot: Snapshot, folder: SharedFolder) -> Verdict:
    point, server, fault = folder["mount"], nfs.host_of(folder["origin"]), folder["fault"]
    mount, unreached = snapshot[mounts].get(point), snapshot[nfs_unreached]
    if mount and not fault:
        return Verdict("pass", f"{point} answers", [f"{point}: {mount['source']}"])
    evidence = [fault["message"]] if fault else []
    evidence += [f"{address}, port {nfs.PORT}: {why}" for address, why in unreached.items()]
    if fault and fault["is_stale"]:
        summary = f"{point} is stale: {server} no longer has the folder that was mounted"
        return Verdict("fail", summary, evidence, f"{_APPLY} mounts it again.")
    if unreached:
        summary = f"{point} {'hangs' if mount else 'is not mounted'}: its server {server} does not answer"
        return Verdict("fail", summary, evidence, f"Bring {server} back. The folder then returns by itself.")
    summary = f"{point} from {server} {'does not answer' if mount else 'is not mounted'}"
    return Verdict("fail", summary, evidence, f"See to {server}'s export; {_APPLY} says what is missing.")


def _on_server(snapshot: Snapshot, folder: SharedFolder, last: Applied) -> Verdict:
    point, name, use = folder["mount"], last["name"], snapshot[nfs_use]
    peers = {peer: at["address"] for peer, at in last["peers"].items() if peer != name}
    if not (peers and use):
        raise UnsupportedError("this host has no peers to share a folder with")
    if _lacks_its_volume(snapshot, folder, last):
        summary = f"{name} cannot serve {point}: the volume that holds it is not mounted"
        return Verdict("fail", summary, [], "hostprep plan --only storage")
    if fault := folder["fault"]:
        return Verdict("fail", f"{name} cannot serve {point}", [fault["message"]], "See the kernel's log.")
    if not use["is_serving"]:
        return Verdict("fail", f"{name} does not serve {point}: {nfs.SERVER} is not running", [], _APPLY)
    if left_out := [peer for peer, at in peers.items() if at not in use["exported"].get(point, ())]:
        return Verdict("fail", f"{name} does not export {point} to {some_of(left_out, 3)}", [], _APPLY)
    return Verdict("pass", f"{name} serves {point} to {counted(len(peers), 'peer')}")


def _lacks_its_volume(snapshot: Snapshot, folder: SharedFolder, last: Applied) -> bool:
    table, scratch = snapshot[mounts], last["config"]["storage"].get("scratch")
    if folder["unit_source"]:
        return folder["mount"] not in table
    volumes = [*snapshot[boot_mounts], *([] if scratch is None else [scratch.get("mount", "/data")])]
    return any(PurePosixPath(folder["mount"]).is_relative_to(at) and at not in table for at in volumes)


def is_in_shared_folder(snapshot: Snapshot, path: str) -> bool:
    wanted, mount = last_applied(snapshot[applied]), holding(snapshot[mounts], path)
    return wanted is not None and mount is not None and mount["path"] == wanted.mount
