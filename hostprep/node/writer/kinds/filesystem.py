"""Files and folders that hostprep owns whole."""

import grp
import os
import pwd
import tempfile
from pathlib import Path

from hostprep.errors import HostprepError
from hostprep.node.system import files, nfs_folders
from hostprep.node.system.machine import Machine
from hostprep.node.writer.kinds.base import NamedByPath
from hostprep.protocol.changes import State


def _describe(access: files.Permissions) -> dict[str, str]:
    owner = files.user_name(access.uid)
    return {"mode": f"{access.mode:04o}", "owner": owner, "group": files.group_name(access.gid)}


def _access(state: State) -> files.Permissions:
    owner, group = state["owner"], state["group"]
    try:
        uid = int(owner) if owner.isdigit() else pwd.getpwnam(owner).pw_uid
        gid = int(group) if group.isdigit() else grp.getgrnam(group).gr_gid
    except KeyError:
        raise HostprepError(f"there is no user and group {owner}:{group} on this host") from None
    return files.Permissions(int(state["mode"], 8), uid, gid)


class WholeFile(NamedByPath):
    """State: content, mode, owner and group."""

    def read(self, machine: Machine, name: str) -> State:
        file = files.read(machine, name)
        return file and {"content": file.text, **_describe(file.access)}

    def write(self, machine: Machine, name: str, state: State) -> None:
        if state is None:
            files.remove(machine, name)
        else:
            files.write(machine, name, files.File(files.encode(state["content"]), _access(state)))


class Directory(NamedByPath):
    """State: mode, owner and group. A folder that holds anything is never removed."""

    def read(self, machine: Machine, name: str) -> State:
        access = files.folder_access(machine, name)
        return access and _describe(access)

    def write(self, machine: Machine, name: str, state: State) -> None:
        folders = nfs_folders if nfs_folders.is_on_nfs(machine, name) else files
        if state is None:
            folders.remove_folder_if_empty(machine, name)
        else:
            folders.write_folder(machine, name, _access(state))


class PrivateKey(NamedByPath):
    """An SSH key made on the node, which it never leaves. State: as for a folder."""

    def read(self, machine: Machine, name: str) -> State:
        try:
            return _describe(files.Permissions.of(os.lstat(machine.path(name))))
        except FileNotFoundError:
            return None

    def write(self, machine: Machine, name: str, state: State) -> None:
        if state is None:
            files.remove(machine, name)
            return
        data = existing.data if (existing := files.read(machine, name)) else _new_key(machine)
        files.write(machine, name, files.File(data, _access(state)))


def _new_key(machine: Machine) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        machine.output("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", f"{folder}/key")
        return Path(folder, "key").read_bytes()
