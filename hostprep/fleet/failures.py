"""What Ansible, ssh, sudo, apt and pip say when they fail, turned into a cause and a next step."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from hostprep.errors import HostprepError, UnreachableError
from hostprep.fleet.support import SUPPORTED
from hostprep.node.checks.findings import Verdict
from hostprep.node.system.dpkg import WAIT_FOR_APT

Refuser = Literal["ssh", "sudo"] | None

_MOST_LINES = 8


@dataclass(frozen=True)
class HostFailure:
    message: str
    remedy: str = ""
    unreachable: bool = False
    # Trying again would not help, and could get the controller banned or the account locked.
    refused_by: Refuser = None

    @classmethod
    def of(cls, error: HostprepError) -> "HostFailure":
        return cls(error.message, error.remedy, isinstance(error, UnreachableError))

    @property
    def status(self) -> str:
        return "unreachable" if self.unreachable else "failed"

    def as_verdict(self, summary: str) -> Verdict:
        return Verdict("unknown" if self.unreachable else "fail", summary, [self.message], self.remedy)


# The first match wins. A cause may use the match's groups, as \1.
_OF_SSH = [
    (
        r"REMOTE HOST IDENTIFICATION HAS CHANGED",
        "its SSH host key is not the one in your known_hosts",
        "If the machine was reinstalled, remove the old key with `ssh-keygen -R ADDRESS`.",
    ),
    (
        r"Host key verification failed|Host Key checking is enabled",
        "its SSH host key is not in your known_hosts",
        "Log in once with ssh, or pass --ssh-common-args='-o StrictHostKeyChecking=accept-new'.",
    ),
    (
        r"UNPROTECTED PRIVATE KEY FILE",
        "ssh will not use your key, because others can read its file",
        "Run `chmod 600` on it.",
    ),
    (
        r"(\S+): Permission denied \([a-z][\w,-]+\)|(Too many authentication failures)",
        r"the SSH login was refused: \1\2",
        "Check the user (-u or ansible_user) and the key (--private-key). A key with a passphrase must be "
        "in ssh-agent; `ssh-copy-id` installs a key on the host.",
    ),
]
_OF_SUDO = [
    (
        r"Missing sudo password|a password is required|interactive authentication is required",
        "sudo needs a password",
        "Pass --ask-become-pass (-K), or set ansible_become_password in a vault.",
    ),
    (r"Incorrect sudo password|Authentication failed, try again", "sudo refused the password", "Check it."),
    (
        r"not in the sudoers file|not allowed to (?:execute|run sudo)|may not run sudo|I can't do that",
        "the user may not use sudo",
        "Log in as root or as a user with full sudo rights (-u USER).",
    ),
    (r"must have a tty to run sudo", "sudo wants a terminal", "Take `requiretty` out of its sudoers."),
    (r"sudo: (?:command )?not found", "sudo is not installed", "Log in as root, and say so with -u root."),
]
_OTHERS = [
    (
        r"Could not resolve hostname ([^:\s]+)",
        r"the name \1 does not resolve",
        "Correct it in the inventory, or give the host an ansible_host.",
    ),
    (
        r"connect to host (\S+) port (\d+): ([^\r\n]+)",
        r"cannot connect to \1 port \2: \3",
        "Check that the machine is up, and its ansible_host and ansible_port.",
    ),
    (r"hostprep-no-python", "the host has no python3", "Install it there: `sudo apt-get install python3`."),
    (
        r'(?s)PRETTY_NAME="?([^"\r\n]+).*hostprep-unsupported (Python [\d.]+)',
        r"\1, with \2, is not supported; nothing was changed",
        SUPPORTED,
    ),
    (r"hostprep-unsupported (Python [\d.]+)", r"this system, with \1, is not supported", SUPPORTED),
    (
        r"(?s)It is held by (process \d+ \([^)]*\)).*Unable to (?:acquire|lock)",
        r"apt's lock is held by \1",
        WAIT_FOR_APT,
    ),
    (
        r"Failed to lock|Unable to (?:acquire the dpkg|lock)",
        "another program holds apt's lock",
        WAIT_FOR_APT,
    ),
    (
        r"No package matching '(\S+)'|Unable to locate package (\S+)|Package '(\S+)' has no installation",
        r"apt has no package named \1\2\3",
        "Correct packages.install, list it in packages.skip, or add its repository (Ubuntu: universe).",
    ),
    (
        r"Failed to fetch (\S+) +([^\n]*)",
        r"apt cannot fetch \1: \2",
        "Check that the host can reach it. On a closed network, set packages.proxy or use a mirror.",
    ),
    (
        r"(?s)The following packages will be REMOVED:\n(.*?)\n\S.*remove is disabled",
        r"apt would have removed packages that the plan did not name, so it did nothing: \1",
        "Remove them yourself if they may go, and apply again.",
    ),
    (
        r"(?s)have unmet dependencies:\n(.*?)\nE:",
        r"apt cannot fit the packages together, so it did nothing:\n\1",
        "Look for a hold (`apt-mark showhold`) or a pin in /etc/apt/preferences.d.",
    ),
    (
        r"Consult (/var/lib/dkms/\S+make\.log)",
        r"the kernel module did not compile; see \1 on the host",
        "The kernel may be too new for the driver. Choose another with driver.branch or driver.rocm.",
    ),
    (
        r"Held packages were changed",
        "a package that has to move is held, so apt did nothing",
        "`apt-mark showhold` lists it, and `sudo apt-mark unhold NAME` releases it.",
    ),
    (
        r"No space left on device",
        "the host's disk is full",
        "Free some space and run the command again; it goes on where it stopped.",
    ),
    (
        r"((?:.*\n){0,3})dpkg: error processing package (\S+)",
        r"the package \2 failed to set itself up:\n\1",
        "Fix the cause and apply again. For a driver, another driver.branch also replaces it.",
    ),
    (
        r"No matching distribution found for (.+)",
        r"pip found nothing for the requirement \1",
        "Correct the job's requirements, and check that the host can reach its package index.",
    ),
]
_KNOWN: dict[Refuser, list[tuple[str, str, str]]] = {"ssh": _OF_SSH, "sudo": _OF_SUDO, None: _OTHERS}


def explain(event: Mapping[str, str]) -> HostFailure:
    said, unreachable = event["message"], event["event"] == "unreachable"
    if event["remedy"]:
        return HostFailure(said, event["remedy"])
    for refused_by, known in _KNOWN.items():
        for pattern, cause, remedy in known:
            if found := re.search(pattern, said):
                return HostFailure(found.expand(cause).strip(), remedy, unreachable, refused_by)
    ending = "\n".join([line.strip() for line in said.splitlines() if line.strip()][-_MOST_LINES:])
    return HostFailure(
        ending if unreachable or not event["task"] else f"{event['task']} failed: {ending}", "", unreachable
    )
