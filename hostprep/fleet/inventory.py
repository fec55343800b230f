"""The hosts of an inventory, each with its configuration. No host is contacted."""

from dataclasses import dataclass, field
from functools import partial

from hostprep.config.loading import Settings
from hostprep.config.schema import HostConfig
from hostprep.config.textfile import did_you_mean
from hostprep.errors import InputError
from hostprep.fleet.inventory_cache import InventoryCache
from hostprep.fleet.inventory_files import check_source, origin_of, unreadable, vault_remedy
from hostprep.fleet.route import Route
from hostprep.fleet.transport.ansible import AnsibleTransport
from hostprep.wording import some_of


@dataclass(frozen=True)
class InventoryHost:
    config: HostConfig
    variables: dict[str, object]  # the hostprep_* ones behind it
    is_local: bool
    uses_password: bool
    route: Route | None = field(default=None, repr=False)  # None where only Ansible can reach it


@dataclass(frozen=True)
class Inventory:
    hosts: dict[str, InventoryHost]  # all that `hosts:` matches, in order
    selected: list[str]  # those within --limit
    groups: dict[str, list[str]]


def read_inventory(ansible: AnsibleTransport, settings: Settings) -> Inventory:
    connection = ansible.connection
    for source in connection.inventories:
        check_source(source)
    pattern = "all" if connection.is_local else settings.config.hosts
    cache = InventoryCache(connection, pattern)
    if (answer := cache.load()) is None:
        if (answer := ansible.resolve_inventory(pattern)) is None:
            raise unreadable(ansible)
        cache.store(answer)

    sources = ", ".join(connection.inventories)
    if not answer["groups"]["all"]:
        raise InputError(f"{sources} lists no host", "Add a line such as `node1 ansible_host=203.0.113.7`.")
    if not answer["hosts"]:
        where = settings.document.where(("hosts",))
        raise InputError(
            f"{where}: hosts: {pattern!r} matches no host in {sources}", _nearest(pattern, answer["groups"])
        )
    if not answer["selected"]:
        problem = f"--limit {connection.limit!r} matches none of the hosts {some_of(list(answer['hosts']))}"
        raise InputError(problem, _nearest(connection.limit or "", answer["groups"]))

    hosts = {}
    for name, host in answer["hosts"].items():
        origin = partial(origin_of, connection.inventories, name, answer["groups"])
        for variable, error in host["errors"].items():
            raise InputError(f"{origin(variable)}: {error}", vault_remedy(error))
        hosts[name] = InventoryHost(
            settings.for_host(host["variables"], origin),
            variables=host["variables"],
            is_local=host["is_local"],
            uses_password=host["uses_password"] or connection.uses_password,
            route=Route(**answer["routes"][name]) if answer["routes"].get(name) else None,
        )
    return Inventory(hosts, answer["selected"], answer["groups"])


def _nearest(pattern: str, groups: dict[str, list[str]]) -> str:
    named = [group for group, members in groups.items() if members]
    return did_you_mean(pattern, named + groups["all"]) or f"The groups are {some_of(named, 12)}."
