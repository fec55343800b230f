"""A task's `repos`, `files`, `volumes` and `working_dir`. The job's folder stands for its working folder."""

import posixpath
import re
import shlex
from collections.abc import Iterator
from typing import Any

from hostprep.jobs.importers.dstack.resources import Tell
from hostprep.jobs.importers.dstack.task import Task

_REPO_TEXT = re.compile(r"(\w+://[^/]+/[^:]+|[\w.-]+@[^:]+:[^:]+|[^:]+)(?::(.+))?")


def preparing_commands(task: Task, tell: Tell) -> Iterator[str]:
    """What brings the task's files to where its commands expect them."""
    for repo in task.repos:
        yield from _repository(task, repo, tell)
    for entry in task.files:
        source, target = _pair(entry, "local_path")
        yield from _from_here(task, f"files: {source}", source, target or source, tell)
    if task.working_dir and task.image and not (task.repos or task.files):
        yield shlex.join(["cd", task.working_dir])
    elif task.working_dir:
        tell("working_dir", f"the job's folder takes the place of {task.working_dir}, wherever that is named")


def volumes_of(task: Task, tell: Tell) -> list[str]:
    kept = []
    for entry in task.volumes:
        is_named = isinstance(entry, dict) and "name" in entry
        source, target = _pair(entry, "name" if is_named else "instance_path")
        subject = f"volumes: {source}"
        if not source.startswith("/"):
            tell(subject, f"mount that volume at {target} on the nodes, and list it in `volumes`")
        elif posixpath.normpath(source) != posixpath.normpath(target):
            tell(subject, f"a folder keeps its own path; write that wherever {target} is named")
        if source.startswith("/") and task.image:
            kept.append(source)
    return kept


def _pair(entry: str | dict[str, Any], source_key: str) -> tuple[str, str]:
    if isinstance(entry, str):
        return entry.partition(":")[::2]
    if not entry.get(source_key):
        raise ValueError(f"an entry of files or volumes has no {source_key}")
    return str(entry[source_key]), str(entry.get("path") or "")


def _repository(task: Task, repo: str | dict[str, Any], tell: Tell) -> Iterator[str]:
    if isinstance(repo, str):
        if not (found := _REPO_TEXT.fullmatch(repo)):
            raise ValueError(f"cannot read the repository {repo!r}")
        repo = {"url" if ":" in found[1] else "local_path": found[1], "path": found[2]}
    target = repo.get("path") or "."
    if not repo.get("url"):
        source = repo.get("local_path") or "."
        yield from _from_here(task, f"repos: {source}", source, target, tell)
        return
    if (inside := _inside(task, target)) is None:
        remedy = "the repository is cloned into the job's folder; correct what names that path"
        tell(f"repos: {target}", remedy)
    # The job's folder is not empty, so it cannot be cloned into.
    folder = inside if inside not in (None, ".") else "repo"
    branch = [f"--branch={repo['branch']}"] if repo.get("branch") else []
    yield shlex.join(["git", "clone", *branch, "--", repo["url"], folder])
    if repo.get("hash"):
        yield shlex.join(["git", "-C", folder, "checkout", repo["hash"]])
    if inside == ".":
        yield "cd repo"
        yield "export DSTACK_REPO_DIR=$PWD DSTACK_WORKING_DIR=$PWD"


def _from_here(task: Task, subject: str, source: str, target: str, tell: Tell) -> Iterator[str]:
    source, inside = posixpath.normpath(source), _inside(task, target)
    if source.startswith(("/", "~", "..")):
        tell(subject, "only the job file's folder is copied; move this into it, or the job file up")
    elif inside is None or (inside != source and "." in (inside, source)):
        tell(subject, f"it stays at {source} in the job's folder; write that wherever {target} is named")
    elif inside != source:
        parent = posixpath.dirname(inside) or "."
        yield shlex.join(["mkdir", "-p", "--", parent])
        yield shlex.join(["ln", "-sfn", "--", posixpath.relpath(f"/{source}", f"/{parent}"), inside])


def _inside(task: Task, path: str) -> str | None:
    """The path from the working folder, unless it lies outside."""
    if task.working_dir and path.startswith("/"):
        path = posixpath.relpath(path, task.working_dir)
    path = posixpath.normpath(path)
    return None if path.startswith(("/", "~", "..")) else path
