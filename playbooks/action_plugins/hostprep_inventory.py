"""Writes down the inventory as a play sees it; ansible-inventory leaves templates and vaults unresolved."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ansible.inventory.manager import InventoryManager
from ansible.plugins.action import ActionBase

PASSWORD_VARIABLES = ("ansible_password", "ansible_ssh_pass", "ansible_ssh_password")


class ActionModule(ActionBase):  # type: ignore[misc]
    _requires_connection = False
    _VALID_ARGS = frozenset({"folder"})

    def run(self, tmp: None = None, task_vars: Any = None) -> dict[str, Any]:
        super().run(tmp, task_vars)
        folder = Path(self._task.args["folder"])
        question = json.loads((folder / "inventory.json").read_bytes())
        groups = plain(task_vars["groups"])

        inventory = InventoryManager(self._loader, parse=False)
        for group, members in groups.items():
            inventory.add_group(group)
            for member in members:
                inventory.add_host(member, group)

        def matching() -> list[str]:
            # Asked for "localhost", Ansible makes one up. hostprep never picks this machine by itself.
            return [host.name for host in inventory.get_hosts(question["pattern"]) if not host.implicit]

        hosts = {name: describe(task_vars["hostvars"][name]) for name in matching()}
        inventory.subset(question["limit"])
        answer = {"groups": groups, "hosts": hosts, "selected": matching()}
        (folder / "inventory.json.reply").write_text(json.dumps(answer))
        return {"changed": False}


def describe(variables: Mapping[str, Any]) -> dict[str, Any]:
    resolved, errors = {}, {}
    for name in [name for name in variables if name.startswith("hostprep_")]:
        try:
            resolved[name] = plain(variables[name])
        except Exception as error:
            errors[name] = str(error) or "it uses a variable that is not defined"
    return {
        "variables": resolved,
        "errors": errors,
        "is_local": str(variables.get("ansible_connection", "")).endswith("local"),
        "uses_password": any(name in variables for name in PASSWORD_VARIABLES),
    }


def plain(value: Any) -> Any:
    if value is None or isinstance(value, bool | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    # A vaulted string is a sequence too; what tells it apart is that it has str's methods.
    if isinstance(value, Sequence) and not hasattr(value, "encode"):
        return [plain(item) for item in value]
    return str(value)
