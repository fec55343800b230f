"""The training user: its folders, limits, environment and keys."""

import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from hostprep.assets import render
from hostprep.config.schema import HostConfig, Training
from hostprep.errors import UnreadableError
from hostprep.node.probe.conflicts import login_only_settings
from hostprep.node.probe.ssh import operator
from hostprep.node.probe.storage import folders, job_losses, lifetimes_in, mounts, real_path_in
from hostprep.node.probe.system import accounts, system
from hostprep.node.system.ephemeral import is_runpod_volume
from hostprep.node.system.mounts import holding
from hostprep.protocol import paths
from hostprep.protocol.changes import Stage, key
from hostprep.protocol.snapshot import NotReadError
from hostprep.provision.host import Host, Part, overridden
from hostprep.provision.resources import Item, Note, Resource, file, file_state, keys
from hostprep.provision.topics.network import cluster_interface
from hostprep.provision.topics.shared.ids import coming_ids, commands_to_create, ids_on
from hostprep.provision.topics.volumes import absent_volume
from hostprep.wording import some_of

_PROFILE = "/etc/profile.d/hostprep.sh"
LOGIN_VARIABLES = "/etc/hostprep/login.env"
_LIMITS = "/etc/security/limits.d/90-hostprep.conf"
_LOGIND = "/etc/systemd/logind.conf.d/90-hostprep.conf"
_SSH_CLIENT = "/etc/ssh/ssh_config.d/hostprep.conf"
_KNOWN_HOSTS = "/etc/hostprep/peer_known_hosts"


def user_resource(host: Host, name: str) -> Resource:
    why, commands = "jobs run as a user without sudo", commands_to_create(host, name)
    if commands and (ids := coming_ids(host, name)):
        why += f", with {ids} for the shared folder"
    return Resource("user", name, "present", why, details={"commands": commands} if commands else {})


def folder_for(host: Host, path: str, user: str, why: str) -> Item:
    """A folder of the user's, unless it is already somebody else's."""
    found = host.snapshot[folders].get(path)
    if found and "error" in found:
        return Note("unknown", path, found["error"], keeps=(key("directory", path),))
    now = host.snapshot.state("directory", path)
    mount = holding(host.snapshot[mounts], real_path_in(host.snapshot, path))
    if mount and is_runpod_volume(mount):
        return Note(
            "not_applicable", path, "RunPod's volume keeps no owners, so this folder is left to its user"
        )
    is_vacant = now is None or (now["owner"] == "root" and host.snapshot[folders][path]["empty"])
    writers = found.get("writers") if found else None
    if writers is not None and user not in host.snapshot[accounts]:
        return Note("deferred", path, f"it is on NFS, and is made once {user} exists")
    if mount and writers is not None and (now is None or now["owner"] != user):
        if now and user in writers:
            return Note(
                "chosen", path, f"it stays {now['owner']}'s, and the NFS server lets {user} write there"
            )
        if is_vacant and not {"root", user} & set(writers):
            return _refused_by_server(host, path, user, mount["source"])
    if not (is_vacant or now["owner"] == user or key("directory", path) in host.owned):
        remedy = f"Make sure that {user} may write there, or choose another folder."
        return Note("warning", path, f"it already belongs to {now['owner']}, and stays so", remedy)
    group = now["group"] if now and now["owner"] == user else host.group_of(user)
    return Resource(
        "directory", path, {"mode": now["mode"] if now else "0755", "owner": user, "group": group}, why
    )


def _refused_by_server(host: Host, path: str, user: str, export: str) -> Note:
    ids = ids_on(host.snapshot, user)
    reason = f"{export} lets neither root nor {user} write there"
    return Note("error", path, reason, f"Make this folder on that server, and give it to {ids or user}.")


def closed_door(host: Host, path: str, user: str) -> Iterator[Note]:
    account = host.snapshot[accounts].get(user)
    for door in host.snapshot[folders][path]["private_parents"]:
        is_let_in = account and (door["uid"] == account["uid"] or door["gid"] in account["gids"])
        if not is_let_in and user != "root":
            remedy = f"Run `sudo chmod o+x {shlex.quote(door['path'])}` there, or choose another folder."
            yield Note("warning", door["path"], f"{user} may not enter it to reach its folders", remedy)


def _folders(training: Training) -> dict[str, str]:
    return {
        training.datasets: "data sets",
        training.runs: "checkpoints and results",
        training.huggingface: "HF_HOME",
    }


def _user(host: Host) -> Iterator[Item]:
    training = host.config.training
    yield user_resource(host, training.user)
    account = host.snapshot[accounts].get(training.user)
    if powerful := sorted(
        {"sudo", "admin", "wheel", "docker", "lxd"} & set(account["groups"] if account else ())
    ):
        yield Note(
            "warning",
            training.user,
            f"the user was already there and can become root through the group {powerful[0]}",
        )
    for path, purpose in _folders(training).items():
        yield absent_volume(host, path) or folder_for(
            host, path, training.user, f"the user's folder for {purpose}"
        )
    doors = (note for path in _folders(training) for note in closed_door(host, path, training.user))
    yield from dict.fromkeys(doors)
    yield from _ephemeral_outputs(host)


def _ephemeral_outputs(host: Host) -> Iterator[Note]:
    """Data sets and caches can be fetched again, so only the checkpoints count."""
    training, lifetimes = host.config.training, lifetimes_in(host.snapshot)
    if not (loss := lifetimes.loss_of(real_path_in(host.snapshot, training.runs))):
        return
    try:
        losses = host.snapshot[job_losses]
    except UnreadableError:  # doctor reports that, and it is no reason to leave the user's folders out
        losses = {}
    if losses and not any(losses.values()):
        return  # the jobs that are here keep copies, and a new one is warned at its start
    reason, volume = f"{training.runs} is on {loss}", lifetimes.found["volume"]
    place = shlex.quote(f"{volume}/runs") if volume else "a disk that lasts"
    remedy = f"Set training.runs_dir to {place}, or give each job a checkpoints.copy_to."
    if losses:
        remedy += " A job that has started keeps its folder."
    if not host.snapshot[system]["systemd"]:
        remedy += (
            f" `hostprep job run` writes into the job's folder, so keep that on {volume or 'such a disk'}."
        )
    yield Note("warning", "outputs", f"{reason}; they belong on {volume}" if volume else reason, remedy)


def _limits(host: Host) -> Iterator[Item]:
    training = host.config.training
    if training.memlock or training.open_files:
        memlock = training.memlock // 1024 if isinstance(training.memlock, int) else training.memlock
        limits = render("limits.conf.j2", user=training.user, memlock=memlock, open_files=training.open_files)
        yield file(
            _LIMITS, limits, "RDMA locks memory, and data loaders open many files", needs="a new login"
        )
    if not training.keep_ipc:
        return
    if not host.snapshot[system]["systemd"]:
        yield Note("not_applicable", "RemoveIPC", "systemd is not running here")
    elif conflict := host.conflict("RemoveIPC", "no", _LOGIND):
        yield overridden("RemoveIPC", conflict)
    else:
        why = "a logout must not delete a running job's shared memory"
        yield file(_LOGIND, render("logind.conf.j2"), why, reloads=("logind",))


def _environment(host: Host) -> Iterator[Item]:
    training = host.config.training
    wanted: dict[str, str | None] = {"HF_HOME": training.huggingface}
    if host.config.network.enabled:
        # gloo would use the address of the host's name, which Debian and Ubuntu set to 127.0.1.1.
        wanted["GLOO_SOCKET_IFNAME"] = cluster_interface(host)
    variables = {name: value for name, value in (wanted | training.env).items() if value is not None}
    content = render("job.env.j2", variables=variables)
    # Any value may be a credential. systemd reads the file as root.
    is_private = any(value is not None for value in training.env.values())
    state = file_state(content, "0600" if is_private else "0644")
    why = "the environment of every job"
    yield Resource("file", paths.JOB_VARIABLES, state, why, needs="a job's next start")
    why = "the user's logins get the same environment"
    if is_private:
        yield _copy_for_logins(host, content, why)
    source = LOGIN_VARIABLES if is_private else paths.JOB_VARIABLES
    profile = render("profile.sh.j2", user=training.user, environment_file=source)
    yield file(_PROFILE, profile, why, needs="a new login")
    yield from _missed_by_jobs(host)


def _missed_by_jobs(host: Host) -> Iterator[Note]:
    """They are not copied: such a script decides by the machine's type, and would have to be run."""
    named = [*host.config.training.env, *host.config.network.nccl]
    if not host.snapshot[system]["systemd"] or any(name.startswith(("NCCL_", "FI_")) for name in named):
        return
    with suppress(NotReadError):  # a snapshot that an earlier release saved
        if scripts := host.snapshot[login_only_settings]:
            reason = f"logins get them from {some_of(scripts)}, which a job under systemd does not read"
            remedy = "Put what `env | grep -E 'NCCL_|FI_|LD_LIBRARY_PATH'` shows there into training.env."
            yield Note("warning", "the image's NCCL settings", reason, remedy)


def _copy_for_logins(host: Host, content: str, why: str) -> Resource:
    """The user must not own job.env, which also reaches what a job's unit runs as root."""
    # This raises for someone who may not read it, and who has none of the values to compare the copy with.
    host.snapshot.state("file", paths.JOB_VARIABLES)
    user = host.config.training.user
    state = file_state(content, "0400", user, host.group_of(user))
    copy = Resource("file", LOGIN_VARIABLES, state, why, needs="a new login")
    try:
        host.snapshot.state_of(copy.key)
    except NotReadError:  # a snapshot that an earlier release saved
        return replace(copy, found=None)
    return copy


def _key_reads(config: HostConfig) -> list[str]:
    ssh = f"~{config.training.user}/.ssh"
    peer_files = [key("private_key", paths.PEER_KEY), *keys("file", _SSH_CLIENT, _KNOWN_HOSTS)]
    return [key("directory", ssh), key("block", f"{ssh}/authorized_keys"), *peer_files]


def _keys(host: Host) -> Iterator[Item]:
    training = host.config.training
    lines, ssh = list(training.authorized_keys), f"~{training.user}/.ssh"
    owner = {"owner": training.user, "group": host.group_of(training.user)}
    if training.peer_ssh and host.has_peers:
        host.cluster.require_network()
        peers = host.cluster.peers
        yield Resource("private_key", paths.PEER_KEY, {"mode": "0600", **owner}, "for SSH between peers")
        names = set(host.cluster.addresses_by_name)
        client = render(
            "ssh-client.conf.j2",
            user=training.user,
            peers=peers,
            names=names,
            key=paths.PEER_KEY,
            known=_KNOWN_HOSTS,
        )
        yield file(_SSH_CLIENT, client, "the user offers that key to peers")
        yield file(
            _KNOWN_HOSTS, render("known_hosts.j2", peers=peers), "and knows their host keys beforehand"
        )
        lines += [
            f'from="{peer["address"]}" {peer["user_key"]}' for peer in peers.values() if peer["user_key"]
        ]
        if keyless := [name for name, peer in peers.items() if not peer["user_key"]]:
            yield Note("held", "peers' keys", f"they are added once {some_of(keyless)} have made theirs")
    if lines:
        new_user = (key("user", training.user),)
        why = "who may log in as the training user"
        # Changing or taking back the operator's own keys could lock them out.
        stage: Stage = "guarded" if training.user == host.snapshot[operator] else "main"
        yield Resource("directory", ssh, {"mode": "0700", **owner}, why, comes_with=new_user)
        yield Resource(
            "block", f"{ssh}/authorized_keys", "\n".join(lines) + "\n", why, stage, comes_with=new_user
        )


def _enabled(config: HostConfig) -> bool:
    return config.training.enabled


PARTS = [
    Part(
        "training.user",
        _enabled,
        lambda config: [key("user", config.training.user), *keys("directory", *_folders(config.training))],
        _user,
        subject="the training user's folders",
    ),
    Part("training.limits", _enabled, lambda _: keys("file", _LIMITS, _LOGIND), _limits),
    Part(
        "training.environment",
        _enabled,
        lambda _: keys("file", paths.JOB_VARIABLES, LOGIN_VARIABLES, _PROFILE),
        _environment,
    ),
    Part("training.keys", _enabled, _key_reads, _keys),
]
