"""The kinds that the playbook changes through Ansible's own modules. Rollback leaves them."""

import hashlib
import json
import pwd

from hostprep.node.system import dpkg, files
from hostprep.node.system.machine import Machine
from hostprep.node.writer.kinds.base import Kind
from hostprep.protocol import paths
from hostprep.protocol.changes import State


class Package(Kind):
    def read(self, machine: Machine, name: str) -> State:
        return "installed" if name in dpkg.database(machine).installed else None


class User(Kind):
    def read(self, machine: Machine, name: str) -> State:
        try:
            pwd.getpwnam(name)
        except KeyError:
            return None
        return "present"


class Upload(Kind):
    """State: the file's SHA-256."""

    def read(self, machine: Machine, name: str) -> State:
        file = files.read(machine, name)
        return file and hashlib.sha256(file.data).hexdigest()


class EnvironmentKind(Kind):
    def expand(self, machine: Machine, pattern: str) -> list[str]:
        return machine.glob(f"{paths.ENVIRONMENTS}/*") if pattern == "*" else [pattern]

    def read(self, machine: Machine, name: str) -> State:
        parts = (f"{name}/{paths.ENVIRONMENT_MARKER}", f"{name}/bin/python")
        return "built" if all(map(machine.exists, parts)) else None


class Interpreter(Kind):
    """An environment that the user brings; it is only ever looked for."""

    def read(self, machine: Machine, name: str) -> State:
        return "present" if machine.path(name).is_file() else None


class Secrets(Kind):
    """State: the variables' names, and nothing that is derived from their values."""

    def read(self, machine: Machine, name: str) -> State:
        file = files.read(machine, name)
        return file and sorted(json.loads(file.data))


class PeerKey(Kind):
    """The key with which a job's supervisors sign their messages. Its bytes are never read here."""

    def read(self, machine: Machine, name: str) -> State:
        return "present" if machine.exists(name) else None
