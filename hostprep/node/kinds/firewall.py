"""ufw's rules and whether they are loaded.

Rules are written into user.rules in ufw's own format, so `ufw status` and `ufw delete` treat them like any
other. The ufw command is not used for that: it rewrites the whole file in place, which a power cut can
tear and a rollback cannot undo to the byte.
"""

import ipaddress
import re
from dataclasses import dataclass

from hostprep.errors import HostprepError
from hostprep.node import files
from hostprep.node.changes import State
from hostprep.node.kinds.base import Writable
from hostprep.node.machine import Machine

OURS, THEIRS = "allow", "allow (not hostprep's)"
ANYWHERE = ("0.0.0.0/0", "::/0")

_INIT = "/lib/ufw/ufw-init"
_FILES = {4: "/etc/ufw/user.rules", 6: "/etc/ufw/user6.rules"}
_COMMENT = b"hostprep".hex()
_PLAIN_ALLOW = re.compile(
    r"\n### tuple ### allow (tcp|udp|any) (\S+) (?:0\.0\.0\.0/0|::/0) any (\S+) in(?: comment=(\w+))?\n"
    r"(?:-A ufw6?-user-input .*\n)"
)


@dataclass(frozen=True)
class Rule:
    """Lets `source` reach `port`, a number or a range such as 6000:6010."""

    source: str
    port: str = "any"
    protocol: str = "any"

    def __str__(self) -> str:
        return f"{'all' if self.port == 'any' else f'{self.port}/{self.protocol}'} from {self.source}"

    @classmethod
    def parse(cls, name: str) -> "Rule":
        target, _, source = name.partition(" from ")
        return cls(source) if target == "all" else cls(source, *target.split("/"))

    @property
    def family(self) -> int:
        return ipaddress.ip_network(self.source).version

    def lines(self) -> str:
        chain, anywhere = ("ufw", ANYWHERE[0]) if self.family == 4 else ("ufw6", ANYWHERE[1])
        match = ""
        if self.port != "any":
            option = "-m multiport --dports" if ":" in self.port else "--dport"
            match += f" -p {self.protocol} {option} {self.port}"
        if self.source != anywhere:
            match += f" -s {self.source}"
        return (
            f"\n### tuple ### allow {self.protocol} {self.port} {anywhere} any {self.source} in"
            f" comment={_COMMENT}\n-A {chain}-user-input{match} -j ACCEPT\n"
        )


def _rules_in(file: files.File | None) -> dict[str, re.Match[str]]:
    found = _PLAIN_ALLOW.finditer(file.text if file else "")
    return {str(Rule(rule[3], rule[2], rule[1])): rule for rule in found}


class FirewallRule(Writable):
    """Named like "22/tcp from 0.0.0.0/0". State: OURS, THEIRS or None."""

    def expand(self, machine: Machine, pattern: str) -> list[str]:
        if pattern != "*":
            return [pattern]
        return [name for path in _FILES.values() for name in _rules_in(files.read(machine, path))]

    def read(self, machine: Machine, name: str) -> State:
        found = _rules_in(files.read(machine, self.path(name))).get(name)
        return found and (OURS if found[4] == _COMMENT else THEIRS)

    def write(self, machine: Machine, name: str, state: State) -> None:
        file = files.read(machine, self.path(name))
        if file is None or "### RULES ###\n" not in file.text:
            raise HostprepError(f"{self.path(name)} is missing or not in ufw's format", "Reinstall ufw.")
        found = _rules_in(file).get(name)
        start, end = found.span() if found else (_place_for(name, file),) * 2
        lines = Rule.parse(name).lines() if state else ""
        files.write(machine, self.path(name), file.with_text(file.text[:start] + lines + file.text[end:]))

    def path(self, name: str) -> str:
        return _FILES[Rule.parse(name).family]


def _place_for(name: str, file: files.File) -> int:
    """hostprep's rules stay together and sorted, so that one which is put back returns to its place."""
    ours = {other: rule for other, rule in _rules_in(file).items() if rule[4] == _COMMENT}
    if later := [rule.start() for other, rule in ours.items() if other > name]:
        return min(later)
    return max(rule.end() for rule in ours.values()) if ours else _end_of_rules(file.text)


def _end_of_rules(text: str) -> int:
    if "\n### END RULES ###" in text:
        return text.index("\n### END RULES ###")
    # The file as the package ships it has no end mark.
    return max([text.index("### RULES ###\n") + 14, *(rule.end() for rule in _PLAIN_ALLOW.finditer(text))])


class Firewall(Writable):
    """State: "active" when ufw's rules are in the kernel, else "inactive"."""

    def read(self, machine: Machine, name: str) -> State:
        if not machine.exists(_INIT):
            return "inactive"
        listed = machine.run("iptables", "--wait", "5", "--list-rules", "ufw-user-input")
        if "Permission denied" in listed.stderr:
            raise PermissionError(0, "Permission denied", "the firewall's state")
        return "active" if listed.returncode == 0 else "inactive"

    def write(self, machine: Machine, name: str, state: State) -> None:
        machine.output(_INIT, "force-reload" if state == "active" else "force-stop", timeout=120)
