"""Where a job would put a secret into a process's arguments, which any user of the node can list."""

import itertools
import posixpath
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

_SHELLS = ("sh", "bash", "dash", "zsh", "ash", "ksh")
# No process is started for these.
_BUILTINS = ("echo", "printf", "test", "[", ":", "true", "false", "read", "cd", "set")
# What is in these reaches a program through a pipe or its environment.
_NOT_ARGUMENTS = ("process_substitution", "herestring_redirect", "heredoc_redirect", "file_redirect")


@dataclass(frozen=True)
class Exposure:
    key: str  # of the job file
    secret: str
    how: str


def exposures(
    secrets: Collection[str], setup: Sequence[str], command: Sequence[str], expand: Sequence[str]
) -> Iterator[Exposure]:
    if not secrets:
        return
    holders = {name: name for name in secrets}
    for key, scripts in (("setup", setup), ("command", _script_in(command))):
        for script in scripts:
            for secret, program in _passed(parse_shell(script), holders):
                yield Exposure(key, secret, f"the shell would put it into the arguments of {program}")
        if key == "setup":
            for name in filter(holders.__contains__, expand):
                yield Exposure("expand", holders[name], f"${{{name}}} would put it into the job's arguments")


def _script_in(words: Sequence[str]) -> list[str]:
    """What a shell among the words gets with -c."""
    has_shell = False
    for word, following in itertools.pairwise(words):
        if has_shell and re.fullmatch(r"-[a-z]*c[a-z]*", word):
            return [following]
        has_shell = has_shell or posixpath.basename(word) in _SHELLS
    return []


def parse_shell(script: str) -> Node:
    return Parser(Language(tree_sitter_bash.language())).parse(script.encode(errors="replace")).root_node


def _passed(node: Node, holders: dict[str, str]) -> Iterator[tuple[str, str]]:
    """Each secret with the program that gets it. `holders` learns of the variables that come to hold one."""
    for child in node.children:
        yield from _passed(child, holders)
    name = text_of(node.child_by_field_name("name"))
    if node.type == "variable_assignment":
        for secret in _values_in(node, holders):
            holders.setdefault(name, secret)
    elif node.type == "command" and name not in _BUILTINS:
        arguments = node.children_by_field_name("argument")
        for argument in arguments:
            yield from ((secret, name) for secret in _values_in(argument, holders))
        for script in _script_in([name, *(text_of(each).strip("'") for each in arguments)]):
            yield from _passed(parse_shell(script), dict(holders))


def _values_in(node: Node, holders: dict[str, str]) -> Iterator[str]:
    """The secrets whose values become part of the node's text."""
    parts, name = node.children, text_of(node.child_by_field_name("name"))
    if node.type in _NOT_ARGUMENTS:
        return
    if node.type in ("simple_expansion", "expansion"):
        found = re.match(r"\$\{?(\w+)(:?\+)?", text_of(node))
        if found and found[1] in holders and not found[2]:
            yield holders[found[1]]
    elif node.type == "command":
        # Of what other programs print, nothing is known.
        parts = node.children_by_field_name("argument") if name in ("echo", "printf", "printenv") else []
        if name == "printenv":
            yield from (holders[word] for word in map(text_of, parts) if word in holders)
    for part in parts:
        yield from _values_in(part, holders)


def text_of(node: Node | None) -> str:
    return (node.text or b"").decode() if node else ""
