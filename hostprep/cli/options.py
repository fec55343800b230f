"""The options that every command on hosts takes, declared once."""

import functools
import getpass
import inspect
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hostprep.cli.terminal import err, say
from hostprep.errors import InputError

if TYPE_CHECKING:
    from hostprep.config.loading import Settings
    from hostprep.fleet.connection import Connection
    from hostprep.fleet.fleet import Fleet
    from hostprep.fleet.inventory import Inventory
    from hostprep.provision.host import Part

Json = Annotated[bool, typer.Option("--json", help="Print one JSON document, and the rest on stderr.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first. Only a terminal is ever asked.")]


def _all_parts() -> list["Part"]:
    from hostprep.jobs.targets.systemd.starting import STARTED_JOBS
    from hostprep.provision.planner import PARTS

    return [*PARTS, STARTED_JOBS]


def all_topics() -> list[str]:
    return list(dict.fromkeys(part.topic for part in _all_parts()))


Only = Annotated[
    list[str] | None,
    typer.Option(
        metavar="TOPIC",
        autocompletion=all_topics,
        help="One of packages, kernel, storage, network, training, access, driver, containers, "
        "monitoring or job.",
    ),
]


def _hosts(*names: str, **settings: Any) -> Any:
    return typer.Option(*names, rich_help_panel="Hosts", show_default=False, **settings)


def _ansible(*names: str, **settings: Any) -> Any:
    return typer.Option(*names, rich_help_panel="As in Ansible", show_default=False, **settings)


def _ansible_file(*names: str, **settings: Any) -> Any:
    return _ansible(*names, exists=True, dir_okay=False, **settings)


@dataclass(frozen=True)
class Hosts:
    inventory: Annotated[
        list[str] | None, _hosts("--inventory", "-i", help="An Ansible inventory, or 'host,'.")
    ] = None
    local: Annotated[bool, _hosts("--local", help="This machine, instead of an inventory.")] = False
    limit: Annotated[str | None, _hosts("--limit", "-l", help="Only the hosts that match this pattern.")] = (
        None
    )
    config: Annotated[
        Path | None, _hosts("--config", help="Default: hostprep.yaml here, else beside the inventory.")
    ] = None
    user: Annotated[str | None, _ansible("--user", "-u", help="Log in as this user.")] = None
    private_key: Annotated[
        Path | None, _ansible_file("--private-key", "--key-file", help="Log in with this key.")
    ] = None
    ask_pass: Annotated[bool, _ansible("--ask-pass", "-k", help="Ask for the SSH password.")] = False
    become: Annotated[bool, _ansible("--become", "-b", help="Run exec's command as root.")] = False
    become_method: Annotated[str | None, _ansible(help="Become root with this instead of sudo.")] = None
    ask_become_pass: Annotated[bool, _ansible("--ask-become-pass", "-K", help="Ask for sudo's password.")] = (
        False
    )
    become_password_file: Annotated[Path | None, _ansible_file(help="Read sudo's password from a file.")] = (
        None
    )
    ask_vault_pass: Annotated[
        bool, _ansible("--ask-vault-pass", "--ask-vault-password", "-J", help="Ask for the vault's password.")
    ] = False
    vault_password_file: Annotated[
        Path | None, _ansible_file(help="Read the vault's password from a file.")
    ] = None
    vault_id: Annotated[list[str] | None, _ansible(help="A vault identity, such as prod@prompt.")] = None
    extra_vars: Annotated[
        list[str] | None, _ansible("--extra-vars", "-e", help="More inventory variables.")
    ] = None
    ssh_common_args: Annotated[str | None, _ansible(help="More arguments for ssh, such as '-J jump'.")] = None
    timeout: Annotated[
        int | None, _ansible("--timeout", "-T", min=1, help="Seconds to wait for a connection.")
    ] = None
    forks: Annotated[int, _ansible("--forks", min=1, help="Hosts at once. Default: 32.")] = 32

    def settings(self) -> "Settings":
        from hostprep.config.loading import load_settings

        if self.local and self.inventory:
            raise InputError("--local and --inventory exclude each other", "Give one of the two.")
        return load_settings(self.config, self.inventory or ())

    @contextmanager
    def reach(self, command: str, settings: "Settings") -> Iterator["Fleet"]:
        from hostprep.cli.progress import HostProgress
        from hostprep.fleet.fleet import Fleet
        from hostprep.fleet.inventory import read_inventory
        from hostprep.fleet.invocation import new_invocation
        from hostprep.fleet.transport.ansible import AnsibleTransport
        from hostprep.fleet.transport.ssh import SshTransport

        connection = self._connection()
        with new_invocation(command) as invocation:
            ansible = AnsibleTransport(connection, invocation)
            inventory = read_inventory(ansible, settings)
            self._warn_if_outranked(inventory)
            transport = SshTransport(ansible, inventory, self.forks)
            fleet = Fleet(connection, settings, invocation, inventory, transport, HostProgress())
            try:
                with closing(transport):
                    yield fleet
            except KeyboardInterrupt:
                if invocation.changes_hosts:
                    say("\nInterrupted. Nothing is half-written; run the command again to finish.", to=err)
                raise
            finally:
                if fleet.failures.keys() & fleet.selected and invocation.log.exists():
                    invocation.keep_log = True
                    say(("The full log: ", "dim"), str(invocation.log), to=err, wrap=False)

    def _warn_if_outranked(self, inventory: "Inventory") -> None:
        routes = (inventory.hosts[name].route for name in inventory.selected if self.user)
        if any(route and route.ssh and f'User="{self.user}"' not in route.ssh for route in routes):
            told = (
                f"the inventory's ansible_user outranks -u, as in Ansible. Pass -e ansible_user={self.user}."
            )
            say(("warning: ", "yellow"), told, to=err)

    def _connection(self) -> "Connection":
        from hostprep.fleet.connection import Connection

        if not (self.local or self.inventory):
            example = "hosts.ini" if Path("hosts.ini").exists() else "INVENTORY"
            raise InputError("no hosts were named", f"Pass -i {example}, or --local for this machine.")
        vault_ids = self.vault_id or []
        passed_on = [
            ("--user", self.user),
            ("--private-key", self.private_key),
            ("--become-password-file", self.become_password_file),
            ("--vault-password-file", self.vault_password_file),
            ("--ssh-common-args", self.ssh_common_args),
            ("--timeout", self.timeout),
            ("--forks", self.forks),
            ("--extra-vars", self.become_method and f"ansible_become_method={self.become_method}"),
            *(("--extra-vars", variables) for variables in self.extra_vars or ()),
            *(("--vault-id", identity) for identity in vault_ids if not identity.endswith("prompt")),
        ]
        asked = {
            "--connection-password-file": self.ask_pass and "SSH password",
            "--become-password-file": self.ask_become_pass and "sudo password",
            "--vault-password-file": (self.ask_vault_pass or "prompt" in vault_ids) and "Vault password",
            **{
                f"--vault-id={name[:-6]}": f"Vault password ({name[:-7]})"
                for name in vault_ids
                if name.endswith("@prompt")
            },
        }
        return Connection(
            self.inventory or [],
            self.limit,
            [f"{flag}={value}" for flag, value in passed_on if value],
            {flag: _ask(prompt) for flag, prompt in asked.items() if prompt},
        )


def _ask(prompt: str) -> str:
    try:
        return getpass.getpass(f"{prompt}: ")
    except EOFError:
        raise InputError(
            f"there is no terminal to ask for the {prompt} on", "Pass it in a file instead."
        ) from None


def on_hosts(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the fields of Hosts as options, and hand them to it as its `hosts` argument."""
    own = [p for p in inspect.signature(command).parameters.values() if p.name != "hosts"]
    shared = inspect.signature(Hosts).parameters

    @functools.wraps(command)
    def with_options(**values: Any) -> None:
        hosts = Hosts(**{name: values.pop(name) for name in shared})
        command(hosts=hosts, **values)

    parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in (*own, *shared.values())]
    with_options.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_options.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_options


def chosen_parts(only: list[str] | None) -> list["Part"]:
    from hostprep.config.textfile import did_you_mean

    known = all_topics()
    topics = [topic.strip() for named in only or known for topic in named.split(",")]
    for topic in topics:
        if topic not in known:
            remedy = did_you_mean(topic, known) or f"The topics are {', '.join(known)}."
            raise InputError(f"--only: there is no topic {topic!r}", remedy)
    return [part for part in _all_parts() if part.topic in topics]
