"""An inventory's files, searched for the line that Ansible does not name when it complains."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from hostprep.config.textfile import suggest_file
from hostprep.config.yamlfile import compose
from hostprep.errors import InputError
from hostprep.fleet.transport.ansible import AnsibleTransport


def files_of(sources: Sequence[str]) -> Iterator[Path]:
    for path in map(Path, sources):
        folders = [path] if path.is_dir() else [path.parent / "group_vars", path.parent / "host_vars"]
        candidates = [path, *(found for folder in folders for found in sorted(folder.rglob("*")))]
        yield from filter(Path.is_file, candidates)


def origin_of(sources: Sequence[str], host: str, groups: dict[str, list[str]], variable: str) -> str:
    """Ansible does not say where a variable came from, so this is the likeliest line that names it."""
    others = {name for name in (*groups, *groups["all"]) if name != host and host not in groups.get(name, ())}
    places = []
    for path in files_of(sources):
        if others & {path.stem, path.parent.name} and {"group_vars", "host_vars"} & set(path.parts):
            continue
        for number, line in enumerate(_text_of(path).splitlines(), start=1):
            if re.match(rf"[^#;]*\b{re.escape(variable)}\b", line) and line.split()[0] not in others:
                places.append((host in (path.stem, path.parent.name, line.split()[0]), f"{path}:{number}"))
    return f"{max(places)[1] if places else 'the inventory'} ({variable} of {host})"


def check_source(source: str) -> None:
    path = Path(source)
    if "," not in source and not path.exists():
        looks_like_host = re.fullmatch(r"[\w@.-]+", source) and path.suffix not in (".ini", ".yml", ".yaml")
        hint = f" For a single host, end its name with a comma: -i {source}," if looks_like_host else ""
        raise InputError(f"the inventory {source} does not exist", suggest_file(path) + hint)
    if path.is_file() and not os.access(path, os.R_OK):
        raise InputError(f"cannot read the inventory {source}: Permission denied")


def unreadable(ansible: AnsibleTransport) -> InputError:
    output = ansible.last_output()
    attempts = re.findall(
        r"Failed to parse inventory with '(\w+)' plugin: (.*)(?:(?!\[WARNING)(?s:.))*?Origin: (.*)", output
    )
    for plugin, problem, origin in reversed(attempts):
        is_yaml = re.search(r"\.(ya?ml|json)\b", origin) is not None
        if plugin == ("yaml" if is_yaml else "ini"):
            place = re.sub(r"^<inventory plugin '\w+' with source '(.*)'>$", r"\1", origin)
            problem = problem.removeprefix("Failed to parse inventory: ")
            place = place if is_yaml else _line_of(problem, place)
            problem = "a bracket is not closed" if "values to unpack" in problem else problem
            return InputError(f"{place}: {problem}", "`hostprep init` writes an example of an inventory.")
    error = ansible.last_error()
    if "YAML" in error and (placed := _yaml_error(ansible.connection.inventories)):
        return placed
    origin = re.search(r"^Origin: (.*)", output, re.MULTILINE)
    place = f"{origin[1]}: " if origin and "/playbooks/" not in origin[1] else ""
    ansible.invocation.keep_log = True
    return InputError(
        f"{place}{error}", vault_remedy(error) or f"Ansible's whole output is in {ansible.invocation.log}."
    )


def vault_remedy(error: str) -> str:
    is_vault = re.search(r"vault|decrypt", error, re.IGNORECASE)
    return "Pass the vault's password with --ask-vault-pass or --vault-password-file." if is_vault else ""


def _line_of(problem: str, place: str) -> str:
    """The INI line that the complaint quotes, else the first with a bracket left open."""
    if not Path(place).is_file():
        return place
    quoted = re.search(r"got: (.*)|'(.*?)'|(\[.*?\])", problem)
    words = re.escape(next(filter(None, quoted.groups()), "")) if quoted else r"\[[^\]]*$"
    for number, line in enumerate(_text_of(Path(place)).splitlines(), start=1):
        if re.match(rf"(?![#;]).*?(?<!\S){words}(?!\S)", line):
            return f"{place}:{number}"
    return place


def _yaml_error(sources: Sequence[str]) -> InputError | None:
    for path in files_of(sources):
        if path.suffix in (".yml", ".yaml") or {"group_vars", "host_vars"} & set(path.parts):
            try:
                compose(_text_of(path), str(path))
            except InputError as error:
                return error
    return None


def _text_of(path: Path) -> str:
    data = path.read_bytes()
    return data.decode(json.detect_encoding(data), errors="replace")
