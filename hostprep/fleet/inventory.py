"""The hosts of an inventory, each with its configuration. No host is contacted."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from hostprep.config.loading import Settings
from hostprep.config.schema import HostConfig
from hostprep.config.textfile import did_you_mean, encoding_of, suggest_file
from hostprep.errors import InputError
from hostprep.fleet.ansible import Ansible
from hostprep.node.wording import some_of


@dataclass(frozen=True)
class Target:
    config: HostConfig
    is_local: bool
    uses_password: bool


@dataclass(frozen=True)
class Inventory:
    hosts: dict[str, Target]  # all that `hosts:` matches, in order
    selected: list[str]  # those within --limit
    groups: dict[str, list[str]]


def read_inventory(ansible: Ansible, settings: Settings) -> Inventory:
    connection, folder = ansible.connection, ansible.run.scratch
    for source in connection.inventories:
        _check_source(source)
    pattern = "all" if connection.is_local else settings.config.hosts
    (folder / "inventory.json").write_text(json.dumps({"pattern": pattern, "limit": connection.limit}))
    ansible.play("inventory.yml", folder, None)
    if not (folder / "inventory.json.reply").exists():
        raise _unreadable(ansible)
    answer = json.loads((folder / "inventory.json.reply").read_bytes())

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
        origin = partial(_origin, connection.inventories, name, answer["groups"])
        for variable, error in host["errors"].items():
            raise InputError(f"{origin(variable)}: {error}", _vault_remedy(error))
        hosts[name] = Target(
            settings.for_host(host["variables"], origin),
            is_local=host["is_local"],
            uses_password=host["uses_password"] or connection.uses_password,
        )
    return Inventory(hosts, answer["selected"], answer["groups"])


def _check_source(source: str) -> None:
    path = Path(source)
    if "," not in source and not path.exists():
        looks_like_host = re.fullmatch(r"[\w@.-]+", source) and path.suffix not in (".ini", ".yml", ".yaml")
        hint = f" For a single host, end its name with a comma: -i {source}," if looks_like_host else ""
        raise InputError(f"the inventory {source} does not exist", suggest_file(path) + hint)
    if path.is_file() and path.suffix not in (".yml", ".yaml", ".json"):
        try:
            with path.open("rb") as stream:
                start = stream.read(4)
        except OSError as error:
            raise InputError(f"cannot read the inventory {source}: {error.strerror}") from None
        if encoding_of(start) != "utf-8-sig" or start.startswith(b"\xef\xbb\xbf"):
            problem = "it is UTF-16 or starts with a byte-order mark, which Ansible takes for part of a name"
            raise InputError(f"{source}:1: {problem}", "Save it as plain UTF-8.")


def _unreadable(ansible: Ansible) -> InputError:
    output = ansible.last_output()
    attempts = re.findall(
        r"Failed to parse inventory with '(\w+)' plugin: (.*)(?:(?!\[WARNING)(?s:.))*?Origin: (.*)", output
    )
    for plugin, problem, origin in reversed(attempts):
        is_yaml = re.search(r"\.(ya?ml|json)\b", origin) is not None
        if plugin == ("yaml" if is_yaml else "ini"):
            place = re.sub(r"^<inventory plugin '\w+' with source '(.*)'>$", r"\1", origin)
            problem = problem.removeprefix("Failed to parse inventory: ")
            return InputError(f"{place}: {problem}", "`hostprep init` writes an example of an inventory.")
    error = ansible.last_error()
    origin = re.search(r"^Origin: (.*)", output, re.MULTILINE)
    place = f"{origin[1]}: " if origin and "/playbooks/" not in origin[1] else ""
    ansible.run.keep_log = True
    return InputError(
        f"{place}{error}", _vault_remedy(error) or f"Ansible's whole output is in {ansible.run.log}."
    )


def _vault_remedy(error: str) -> str:
    is_vault = re.search(r"vault|decrypt", error, re.IGNORECASE)
    return "Pass the vault's password with --ask-vault-pass or --vault-password-file." if is_vault else ""


def _nearest(pattern: str, groups: dict[str, list[str]]) -> str:
    named = [group for group, members in groups.items() if members]
    return did_you_mean(pattern, named + groups["all"]) or f"The groups are {some_of(named, 12)}."


def files_of(sources: Sequence[str]) -> Iterator[Path]:
    for path in map(Path, sources):
        folders = [path] if path.is_dir() else [path.parent / "group_vars", path.parent / "host_vars"]
        candidates = [path, *(found for folder in folders for found in sorted(folder.rglob("*")))]
        yield from filter(Path.is_file, candidates)


def _origin(sources: Sequence[str], host: str, groups: dict[str, list[str]], variable: str) -> str:
    """Ansible does not say where a variable came from, so this is the likeliest line that names it."""
    others = {name for name in (*groups, *groups["all"]) if name != host and host not in groups.get(name, ())}
    places = []
    for path in files_of(sources):
        if others & {path.stem, path.parent.name} and {"group_vars", "host_vars"} & set(path.parts):
            continue
        for number, line in enumerate(path.read_text(errors="replace").splitlines(), start=1):
            if re.match(rf"[^#;]*\b{re.escape(variable)}\b", line) and line.split()[0] not in others:
                places.append((host in (path.stem, path.parent.name, line.split()[0]), f"{path}:{number}"))
    return f"{max(places)[1] if places else 'the inventory'} ({variable} of {host})"
