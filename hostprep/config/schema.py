"""The schema of hostprep.yaml. Every default lives here."""

import ipaddress
import re
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from hostprep.config.access import Access, Cidr
from hostprep.config.catalog import Catalog
from hostprep.config.health import Doctor, Monitoring
from hostprep.config.stack import Containers, Driver
from hostprep.config.storage import Storage
from hostprep.config.values import (
    Count,
    Line,
    NodePath,
    NoneAsEmpty,
    OffAsNone,
    OneOrMany,
    Seconds,
    Section,
    Size,
    Switchable,
    Text,
    Url,
    UserName,
    VariableName,
    Word,
    as_boolean,
    matching,
)
from hostprep.node.checks.check_policy import CheckPolicy
from hostprep.node.writer.kinds.kernel_values import dotted


def _sysctl_name(name: str) -> str:
    if not re.fullmatch(r"[\w-]+([./][\w@:+-]+)+", name, re.ASCII):
        raise ValueError(f"{name!r} is not a sysctl's full name, such as vm.swappiness")
    return dotted(name)


def _sysctl_value(value: str) -> str:
    if as_boolean(value) is not None:
        raise ValueError(f"the kernel takes 1 or 0 for {value!r}; null leaves the setting alone")
    # As the kernel will show it, so that the two compare equal.
    return re.sub(r"(?<!\S)0x[0-9a-fA-F]+(?!\S)", lambda word: str(int(word[0], 16)), " ".join(value.split()))


def _address(value: str) -> str:
    try:
        return str(ipaddress.ip_address(value.partition("%")[0]))
    except ValueError:
        raise ValueError(f"{value!r} is not an IP address") from None


def _not_root(user: str) -> str:
    if user == "root":
        raise ValueError("the training user must not be root; a job can name `user: root` for itself")
    return user


PackageName = Annotated[
    Text, matching(r"[a-z0-9][a-z0-9.+-]*[a-z0-9+](:[a-z0-9]+)?", "a Debian package's name")
]
SysctlName = Annotated[Text, AfterValidator(_sysctl_name)]
SysctlValue = Annotated[Word, AfterValidator(_sysctl_value)]
HostPattern = Annotated[Word, BeforeValidator(lambda v: ",".join(map(str, v)) if isinstance(v, list) else v)]
NcclName = Annotated[Text, matching(r"NCCL_[A-Z0-9_]+", "an NCCL variable; others go in training.env")]
PublicKey = Annotated[
    Line,
    AfterValidator(str.strip),
    matching(r"(.+ )?(ssh|ecdsa|sk)-[\w@.-]+ AAAA[A-Za-z0-9+/=]{40,}( .*)?", "a line of an SSH .pub file"),
]


class Packages(Switchable):
    tools: bool = True
    """Install the usual build and operator tools."""
    install: Annotated[list[PackageName], OneOrMany] = []
    """Further packages. hostprep never removes a package."""
    skip: Annotated[list[PackageName], OneOrMany] = []
    """Usual tools to leave out."""
    security_updates: bool = True
    """Unattended updates that leave the kernel, the GPU stack and running jobs alone, and never reboot."""
    lock_timeout: Seconds = 1200
    """How long to wait for another program's apt lock, and for a stage of cloud-init."""
    proxy: Url | None = None
    """An HTTP proxy for apt, for repositories' keys, and for pip when it builds a job's environment."""
    no_proxy: Annotated[list[Annotated[Text, matching(r"[A-Za-z0-9.-]+", "a host's name")]], OneOrMany] = []
    """Hosts that are reached without it."""


class Kernel(Switchable):
    sysctl: Annotated[dict[SysctlName, SysctlValue | None], NoneAsEmpty] = {}
    """Merged over the defaults for the machine; `null` leaves a setting alone."""
    thp: Literal["always", "madvise", "never"] | None = "madvise"
    """Transparent huge pages."""
    thp_defrag: Literal["always", "defer", "defer+madvise", "madvise", "never"] | None = "defer"
    """What a fault does when no huge page is free. Only `defer` and `never` do not stall it."""
    governor: Annotated[
        Literal["performance", "powersave", "schedutil", "ondemand", "conservative"] | None, OffAsNone
    ] = "performance"
    """The CPU frequency governor."""
    max_idle_latency_us: Annotated[Annotated[Count, Field(ge=1, le=1_000_000)] | None, OffAsNone] = None
    """Keep CPUs out of C-states that take longer than this to leave; 99 suits most servers."""


class Network(Switchable):
    cluster: bool = True
    """Whether the host trains together with the others. With `false` it has no peers and is nobody's peer."""
    cluster_cidr: Cidr | None = None
    """The network that carries training traffic. Default: the private network that the peers share."""
    cluster_address: Annotated[Text, AfterValidator(_address)] | None = None
    """This host's address on that network, for an inventory variable where no subnet says it."""
    peer_names: bool = True
    """Put the peers' inventory names in `/etc/hosts`."""
    nccl: Annotated[dict[NcclName, Annotated[Text, matching(r"\S+", "one word")] | None], NoneAsEmpty] = {}
    """Merged over the defaults for `/etc/nccl.conf`; `null` leaves a variable out."""
    time_sync: bool = True
    """Install chrony, unless another daemon keeps the time."""


class Training(Switchable):
    user: Annotated[UserName, AfterValidator(_not_root)] = "trainer"
    """The user that jobs run as. It is created without sudo and without a password."""
    root: NodePath = "/data"
    """Where the folders below go by default. Jobs' working folders are in its `jobs/`."""
    data_dir: NodePath | None = None
    """For data sets. Default: `datasets` under `root`."""
    runs_dir: NodePath | None = None
    """For checkpoints and results. Default: `runs` under `root`."""
    hf_home: NodePath | None = None
    """`HF_HOME`. Default: `huggingface` under `root`."""
    memlock: Annotated[Literal["unlimited"] | Size | None, OffAsNone] = "unlimited"
    """Memory that may be locked, in logins and jobs. RDMA needs all of it."""
    open_files: Annotated[Annotated[Count, Field(ge=1024, le=1_048_576)] | None, OffAsNone] = 1_048_576
    """The limit on open files, in logins and jobs."""
    keep_ipc: bool = True
    """Keep logind from deleting a job's shared memory when its user logs out (`RemoveIPC=no`)."""
    env: Annotated[dict[VariableName, Line | None], NoneAsEmpty] = {}
    """Variables for every job and for the user's logins. Other users of the host cannot read them."""
    authorized_keys: Annotated[list[PublicKey], OneOrMany] = []
    """Public keys that may log in as the user."""
    peer_ssh: bool = False
    """Let the user SSH between peers, with a key that is made on each and works only from there."""

    def under_root(self, name: str) -> str:
        return f"{self.root.rstrip('/')}/{name}"

    @property
    def datasets(self) -> str:
        return self.data_dir or self.under_root("datasets")

    @property
    def runs(self) -> str:
        return self.runs_dir or self.under_root("runs")

    @property
    def huggingface(self) -> str:
        return self.hf_home or self.under_root("huggingface")


class HostConfig(Section):
    """What the inventory variables `hostprep_<key>` can override for a group or a host."""

    profile: Literal["auto", "workstation", "server"] = "auto"
    """`auto` takes a machine with several GPUs, several NUMA nodes or peers for a server."""
    packages: Packages = Packages()
    kernel: Kernel = Kernel()
    storage: Storage = Storage()
    network: Network = Network()
    training: Training = Training()
    access: Access = Access()
    driver: Driver = Driver()
    containers: Containers = Containers()
    doctor: Doctor = Doctor()
    monitoring: Monitoring = Monitoring(enabled=False)
    catalog: Catalog = Catalog.model_validate({})
    """Merged over [the tables](../hostprep/config/catalog.yaml) of cards, package names and repositories."""

    @property
    def check_policy(self) -> CheckPolicy:
        doctor = self.doctor
        thresholds = {name: float(value) for name, value in doctor.thresholds.items()}
        return CheckPolicy(doctor.silence, thresholds, doctor.gpus, self.driver.gds, self.training.runs)


class Config(HostConfig):
    hosts: HostPattern = "all"
    """An Ansible pattern for the hosts to prepare. They are each other's peers."""
    jobs: Annotated[list[Word], OneOrMany] = []
    """Job files that `apply` installs and starts, relative to this file."""
