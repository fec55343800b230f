"""Tells hostprep the inventory as a play sees it; ansible-inventory leaves templates and vaults unresolved.

The answers go through a pipe, since they may hold vaulted values.
"""

import fcntl
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ansible import constants
from ansible.inventory.manager import InventoryManager
from ansible.plugins.action import ActionBase
from ansible.plugins.loader import vars_loader
from ansible.utils.path import unfrackpath

PASSWORD_VARIABLES = ("ansible_password", "ansible_ssh_pass", "ansible_ssh_password")


class ActionModule(ActionBase):  # type: ignore[misc]
    _requires_connection = False
    _VALID_ARGS = frozenset({"tell"})

    def run(self, tmp: None = None, task_vars: Any = None) -> dict[str, Any]:
        super().run(tmp, task_vars)
        answer: dict[str, Any] = {}
        with open(Path(os.environ["HOSTPREP_PLAN"], "inventory.json"), "rb") as asked:
            if self._task.args["tell"] == "hosts":
                answer = self._hosts(json.load(asked), task_vars)
            else:
                # Without a route, hostprep reaches the host through Ansible, which then says what is wrong.
                with suppress(Exception):
                    answer = {"host": task_vars["inventory_hostname"], "route": plain(self._route())}
            fcntl.flock(asked, fcntl.LOCK_EX)  # among the workers
            with open(int(os.environ["HOSTPREP_ANSWERS_FD"]), "w", closefd=False) as pipe:
                print(json.dumps(answer), file=pipe)
        return {"changed": False}

    def _route(self) -> dict[str, Any] | None:
        """The very command lines that Ansible would run, caught just before it would."""
        connection, caught = self._connection, []
        if connection.ansible_name not in ("ansible.builtin.ssh", "ansible.builtin.local"):
            return None

        def catch(command: Any, *_: Any, **__: Any) -> tuple[int, bytes, bytes]:
            caught.append([os.fsdecode(word) for word in command] if is_ssh else [command])
            return 0, b"", b""

        route: dict[str, Any] = {"timeout": self._play_context.timeout}
        if is_ssh := connection.ansible_name == "ansible.builtin.ssh":
            option = connection.get_option
            if option("private_key") or option("pkcs11_provider"):
                return None
            if option("password_mechanism") != "disable":
                route["ssh_password"] = option("password") or self._play_context.password
                route["ssh_prompt"] = option("sshpass_prompt") or "assword"
                connection.set_option("password_mechanism", "ssh_askpass")
            route |= {"timeout": option("timeout"), "retries": option("reconnection_retries")}
        setattr(connection, "_run" if is_ssh else "exec_command", catch)
        command = self._shared_loader_obj.action_loader.get("hostprep_node", class_only=True).COMMAND
        for sudoable in (False, True):
            self._low_level_execute_command(command, in_data=b"\n", sudoable=sudoable)
        (*ssh, route["login_command"]), (*_, route["root_command"]) = caught
        if is_ssh:
            control = connection.control_path_dir
            route |= {"ssh": ssh[:-1], "address": ssh[-1], "control_folder": control and unfrackpath(control)}
        if (become := connection.become) and route["root_command"] != route["login_command"]:
            if become.ansible_name not in ("ansible.builtin.sudo", "hostprep_sudo"):
                route["root_command"] = None
            elif become.expect_prompt():
                route |= {"sudo_prompt": become.prompt, "sudo_password": become.get_option("become_pass")}
        return route

    def _hosts(self, question: dict[str, Any], task_vars: Any) -> dict[str, Any]:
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
        # Plugins of the user's own may take hosts and variables from anywhere.
        plugins = {*constants.INVENTORY_ENABLED, *constants.VARIABLE_PLUGINS_ENABLED}
        usual = {"host_list", "script", "auto", "yaml", "ini", "toml", "host_group_vars"}
        has_own_plugins = bool(plugins - usual) or any(
            plugin.ansible_name != "ansible.builtin.host_group_vars" for plugin in vars_loader.all()
        )
        return {"groups": groups, "hosts": hosts, "selected": matching(), "has_own_plugins": has_own_plugins}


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
