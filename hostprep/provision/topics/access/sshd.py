"""sshd takes keys only, where the operator is known to have one that works."""

from collections.abc import Iterator

from hostprep.assets import render
from hostprep.node.probe.ssh import Sshd, last_login_method, login, sshd
from hostprep.provision.host import Host, Part
from hostprep.provision.resources import EVERYTHING, Item, Note, file

# sshd takes the first value that it reads, and cloud-init's file is 50-cloud-init.conf.
_DROP_IN = "/etc/ssh/sshd_config.d/00-hostprep.conf"
_KEYS_ONLY = {"PasswordAuthentication": "no", "KbdInteractiveAuthentication": "no"}


def _sshd(host: Host) -> Iterator[Item]:
    running, settings = host.snapshot[sshd], host.config.access.ssh
    keys_only = settings.keys_only
    present = host.snapshot.state("file", _DROP_IN)
    if keys_only and not _is_keys_only(present) and (obstacle := _obstacle(host, running)):
        yield obstacle
        keys_only = False
    named = {name.lower() for name in settings.options}
    ours = {name: value for name, value in _KEYS_ONLY.items() if keys_only and name.lower() not in named}
    if not (ours or settings.options):
        return
    if not running["reads_drop_ins"]:
        remedy = "Put `Include /etc/ssh/sshd_config.d/*.conf` on its first line."
        yield Note("error", "sshd", "/etc/ssh/sshd_config does not read drop-ins", remedy, EVERYTHING)
        return

    content = render("sshd.conf.j2", options=ours | settings.options)
    why = "passwords can be guessed" if ours else "set in access.ssh.options"
    yield file(_DROP_IN, content, why, stage="guarded", reloads=("sshd",))
    if present and present["content"] == content:
        for name, value in ours.items():
            if (effective := running["effective"].get(name.lower(), [])) != [value]:
                reason = f"`sshd -T` gives {' '.join(effective)}: something is read before {_DROP_IN}"
                yield Note("error", name, reason, f"Find it with `grep -ri {name} /etc/ssh` and remove it.")
    if ours:
        for place in running["password_exceptions"]:
            yield Note(
                "overridden", "keys only", f"the Match block at {place} lets some logins use a password"
            )


def _is_keys_only(drop_in: dict[str, str] | None) -> bool:
    return drop_in is not None and "PasswordAuthentication no" in drop_in["content"]


def _obstacle(host: Host, running: Sshd) -> Note | None:
    if all(running["effective"].get(name.lower()) == [value] for name, value in _KEYS_ONLY.items()):
        return None
    # Without a password, Ansible tells ssh to try nothing but keys; this login is then the proof.
    if host.uses_password:
        remedy = (
            "Install your key with ssh-copy-id, and take the password out of the inventory and the flags."
        )
        return Note("held", "keys only", "you log in with a password, so no key is known to work", remedy)
    is_at_console = host.is_local and not host.only_looking and not host.snapshot[login]
    # Over SSH, --local holds all of sshd back, and says why.
    if is_at_console and host.snapshot[last_login_method] != "publickey":
        reason = "your last SSH login here, if any, was not by key, so no key is known to work"
        return Note("held", "keys only", reason, "Log in once with your key, then apply again.")
    if host.is_local and host.only_looking:
        return Note("held", "keys only", "it is switched on only once a key is known to work")
    return None


PART = Part(
    "access.sshd",
    lambda config: config.access.enabled and config.access.ssh.enabled,
    lambda _: [f"file:{_DROP_IN}"],
    _sshd,
)
