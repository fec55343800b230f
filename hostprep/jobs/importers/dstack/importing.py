"""`job import`: the text of a job file that does what a task does, and all that did not carry over."""

import re
import shlex
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hostprep.config.validation import validate
from hostprep.config.values import as_boolean
from hostprep.config.yamlfile import Document, parse_yaml, read_yaml, yaml_text
from hostprep.errors import InputError
from hostprep.jobs.file.exposure import exposures
from hostprep.jobs.file.loading import job_from
from hostprep.jobs.file.schema import JobFile
from hostprep.jobs.importers.dstack.commands import keys_of
from hostprep.jobs.importers.dstack.places import preparing_commands, volumes_of
from hostprep.jobs.importers.dstack.resources import Tell, requires_of
from hostprep.jobs.importers.dstack.task import NOT_CARRIED, Task, TaskFile

_INTERPOLATION = re.compile(r"(\$?)\$\{\{\s*(.*?)\s*\}\}")
_CREDENTIAL = re.compile(
    r"TOKEN|SECRET|PASS|PWD|KEY|CRED|AUTH|HOOK|DSN|URL|URI|(?<![A-Z])PAT\b", re.IGNORECASE
)
_ORDER = (
    *("name", "image", "volumes", "requirements", "setup", "script", "module", "command", "args", "expand"),
    *("output_dir", "launcher", "accelerate", "nodes", "processes", "requires", "env", "secrets"),
    *("dstack_env", "retries", "stop_timeout"),
)


@dataclass(frozen=True)
class Imported:
    text: str
    remarks: list[tuple[str, str]]  # what did not carry over as it was, and why


def import_task(path: Path) -> Imported:
    document, remarks = read_yaml(path), []
    task = _task_in(document)

    def tell(subject: str, reason: str) -> None:
        remarks.append((subject, reason))

    for key in NOT_CARRIED:
        if (value := getattr(task, key)) not in (None, {}, []) and as_boolean(value) is not False:
            tell(key, NOT_CARRIED[key])
    try:
        requires = requires_of(task.resources, tell)
    except ValueError as error:
        raise InputError(f"{document.where(('resources',))}: resources: {error}") from None
    try:
        keys = _keys(task, path, tell) | {"requires": requires}
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
    job = {key: keys[key] for key in _ORDER if keys.get(key) not in (None, [], {})}
    validate(JobFile, job, lambda _: f"{path} gives no valid job")
    text = yaml_text(job)
    try:
        job_from(parse_yaml(text, "the job file"), path)
    except InputError as error:
        tell("the job does not load yet", f"{error.message}. {error.remedy}".strip())
    return Imported(text, remarks)


def _task_in(document: Document) -> Task:
    kind = document.data.get("type") if isinstance(document.data, dict) else None
    if kind != "task":
        found = f"its type is {kind}" if kind else "it has no `type: task`"
        raise InputError(f"{document.where(('type',))}: this is not a dstack task: {found}")
    task = validate(TaskFile, document.data, document.where)
    if task.groups:
        raise InputError(
            f"{document.where(('groups',))}: groups: every node of a job runs the same command",
            "Make a task of each group.",
        )
    if task.stop_criteria != "all-done" and task.nodes > 1:
        raise InputError(
            f"{document.where(('stop_criteria',))}: stop_criteria is {task.stop_criteria}, and a job ends "
            "only when its command has ended on every node",
            "Have the other nodes' commands end too. To measure NCCL between nodes, run `hostprep bench`.",
        )
    return task


def _keys(task: Task, path: Path, tell: Tell) -> dict[str, Any]:
    name = task.name or re.sub(r"(^|\.)dstack$", "", path.stem).strip(".") or path.absolute().parent.name
    name = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    name = re.sub(r"[^A-Za-z0-9_.-]+", "-", name).strip("-._")[:64] or "task"
    secrets = [key for key, value in task.env.items() if value is None]
    commands = [_interpolated(command, secrets, tell) for command in task.commands]
    if task.entrypoint:
        commands = [shlex.join([*shlex.split(task.entrypoint), *commands])]
    env, exports = {}, []
    for key, value in ((key, value) for key, value in task.env.items() if value is not None):
        if (found := _INTERPOLATION.fullmatch(value)) and found[2] == f"secrets.{key}":
            secrets.append(key)
        elif any(not found[1] for found in _INTERPOLATION.finditer(value)):
            quoted = re.sub(r'[\\"`]|\$(?!\$?\{\{)', r"\\\g<0>", value)
            exports.append(f'export {key}="{_interpolated(quoted, secrets, tell)}"')
        else:
            env[key] = _interpolated(value, secrets, tell)
    scripts = [*exports, *preparing_commands(task, tell), *commands] if commands else []
    keys = keys_of(task, scripts, env | {"DSTACK_RUN_NAME": name}, tell)
    for setting in _settings_in_arguments(task, keys, secrets):
        secrets.remove(setting)
        keys["setup"].insert(0, f': "${{{setting}:?give it a value in env, in the job file}}"')
        tell(setting, "a command's arguments name it, so it cannot be a secret; give it a value in `env`")
    if isinstance(task.retry, dict):
        tell("retry", "hostprep restarts by the cause of a failure, and counts `retries` in place of time")
    return keys | {
        "name": name,
        "image": task.image,
        "volumes": volumes_of(task, tell),
        "nodes": task.nodes if task.nodes > 1 else None,
        "env": env | keys.get("env", {}),
        "secrets": list(dict.fromkeys(secrets)),
        "dstack_env": _needs_dstack_variables(keys, task) or None,
        "retries": 0 if task.retry is False else None,
        "stop_timeout": task.stop_duration,
    }


def _settings_in_arguments(task: Task, keys: dict[str, Any], secrets: list[str]) -> list[str]:
    """A bare name in a task's `env` is a credential, or just something that its user is to fill in."""
    bare = [name for name, value in task.env.items() if value is None and secrets.count(name) == 1]
    uses = keys["setup"], keys.get("command", []), keys.get("expand", [])
    return [name for name in bare if not _CREDENTIAL.search(name) and any(exposures([name], *uses))]


def _needs_dstack_variables(keys: dict[str, Any], task: Task) -> bool:
    """On several nodes a command has no other way to find its peers, though it may read them in a script."""
    return bool(re.search(r"\$\{?DSTACK_", repr(keys))) or ("command" in keys and task.nodes > 1)


def _interpolated(text: str, secrets: list[str], tell: Tell) -> str:
    """Adds to `secrets` those that the text names."""

    def replacement(found: re.Match[str]) -> str:
        if found[1]:
            return found[0][1:]
        if secret := re.fullmatch(r"secrets\.(\w+)", found[2]):
            if text.count("'", 0, found.start()) % 2:
                tell(found[0], "it is now a variable, which the shell does not read inside single quotes")
            secrets.append(secret[1])
            return f"${{{secret[1]}}}"
        if found[2] == "run.args":
            tell(found[0], "write those arguments into the job file")
            return ""
        raise ValueError(f"{found[0]} has no value outside dstack")

    return _INTERPOLATION.sub(replacement, text)
