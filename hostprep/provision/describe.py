"""A change in words, for plans, the history and doctor's evidence."""

import difflib
import re

from hostprep.node.system.scratch import is_array
from hostprep.node.writer.applied import HIDDEN
from hostprep.node.writer.kinds import published_ports
from hostprep.node.writer.reloads import RELOADS
from hostprep.protocol import paths
from hostprep.protocol.changes import Change, State, key
from hostprep.provision.topics.training import LOGIN_VARIABLES

_TEXTS = ("file", "block", "repository")
_PRIVATE_VALUE = re.compile(r"^(?![-+ ]?(?:HF_HOME|GLOO_SOCKET_IFNAME)=)([^=\n]*=).*", re.MULTILINE)
_LABELS = {
    "enablement": "{} at boot",
    "fstab": "{} in /etc/fstab",
    "mount": "{} mounted",
    "volume": "{} volume",
    "fstab_entry": "{} in /etc/fstab",
    "block": "{} (hostprep's lines)",
    "firewall_rule": "ufw: {}",
    "package": "package {}",
    "user": "user {}",
    "reload": "{} reload",
    "confirmation": "confirmation of run {}",
    "dpkg": "interrupted {} run",
    "pause": "job {}",
    "resume": "job {}",
}


def label(change: Change) -> str:
    if change.key == key("firewall", published_ports.NAME):
        return "ufw's rules for Docker's ports"
    return _LABELS.get(change.kind, "{}").format(change.name)


def transition(change: Change) -> str:
    """ "current -> wanted"."""
    if change.kind == "dpkg":
        return "unfinished -> finished"
    if change.kind == "volume":
        layout = f" on RAID 0 of {len(change.after['disks'])} disks" if is_array(change.after) else ""
        return f"{change.before or 'absent'} -> {change.after['filesystem']}{layout}"
    if change.kind in (*_TEXTS, "upload") and change.before and change.after:
        was, will = (_access(state) for state in (change.before, change.after))
        return f"{was} -> {will}" if was != will else "differs"
    return f"{_brief(change, change.before)} -> {_brief(change, change.after)}"


def one_line(change: Change) -> str:
    return f"{label(change)}: {transition(change)}"


def diff(change: Change) -> list[str]:
    """The changed lines of a file, each starting with "+", "-" or a space."""
    if change.kind == "volume":
        return [f"-format {disk}" for disk in change.details["formats"]]
    if change.kind not in _TEXTS:
        return []
    before, after = (_text(state).splitlines() for state in (change.before, change.after))
    lines = list(difflib.unified_diff(before, after, n=1, lineterm=""))[2:]
    return [" ..." if line.startswith("@@") else _masked(change, line) for line in lines[1:]]


def shown(change: Change, state: State) -> State:
    """Its state before or after, as it may be printed."""
    if change.kind == "file" and state:
        return state | {"content": _masked(change, state["content"])}
    return state


def _masked(change: Change, text: str) -> str:
    """The values of training.env may be credentials."""
    if change.name in (paths.JOB_VARIABLES, LOGIN_VARIABLES):
        return _PRIVATE_VALUE.sub(rf"\1{HIDDEN}", text)
    return text


def needs(change: Change) -> list[str]:
    """What it takes for the change to have effect."""
    return [RELOADS[name].description for name in change.reloads] + ([change.needs] if change.needs else [])


def _text(state: State) -> str:
    return str(state["content"] if isinstance(state, dict) else state or "")


def _access(state: State) -> str:
    return f"{state['owner']}:{state['group']} {state['mode']}" if isinstance(state, dict) else ""


def _brief(change: Change, state: State) -> str:
    if not state and (state is None or change.kind == "block"):
        return "absent"
    if change.kind in (*_TEXTS, "upload"):
        return "present"
    return _access(state) or (", ".join(state) if isinstance(state, list) else str(state))
