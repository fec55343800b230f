"""The schemas of the `driver` and `containers` sections."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, StrictBool, model_validator

from hostprep.config.catalog import Modules
from hostprep.config.values import (
    Count,
    OffAsNone,
    OneOrMany,
    Section,
    Switchable,
    UserName,
    Version,
    Word,
    as_boolean,
    as_section,
)

Auto = Literal["auto"]
Switch = BeforeValidator(lambda value: value if as_boolean(value) is None else as_boolean(value))
Watts = BeforeValidator(lambda value: value.rstrip("Ww ") if isinstance(value, str) else value)


class Driver(Switchable):
    vendor: Literal["auto", "nvidia", "amd"] = "auto"
    """Whose GPUs to prepare, on a machine that has both."""
    branch: Auto | Annotated[Count, Field(ge=100, le=999)] = "auto"
    """NVIDIA's driver branch. `auto` keeps a working driver; a number replaces one of another branch."""
    modules: Auto | Modules = "auto"
    """`open` or `proprietary` kernel modules. `auto` goes by the cards."""
    source: Literal["auto", "distribution", "nvidia"] = "auto"
    """Whose repository the driver comes from. `auto` is the distribution's, if that serves the cards."""
    dkms: bool = False
    """Build the kernel module on the node, even where a signed one or the kernel's own would do."""
    fabric_manager: Auto | bool = "auto"
    """`auto` installs it on NVSwitch boards."""
    persistence: bool = True
    """Keep the driver initialised between jobs."""
    power_limit: Annotated[Annotated[Count, Watts, Field(ge=1)] | None, OffAsNone] = None
    """Watts for each GPU, within the card's own range."""
    require_ecc: bool = False
    """Switch ECC on, and fail on a card that has none."""
    cuda_toolkit: Annotated[Auto | StrictBool | Version, Switch] = "auto"
    """`true`, `false` or a version such as `12.8`. `auto` installs it for a job that uses DeepSpeed."""
    rocm: Auto | Version = "auto"
    """ROCm's version. `auto` keeps one that is installed, else takes the catalog's newest."""
    rdma: bool = False
    """Install RDMA's user space and UCX, and load `nvidia-peermem` where it can be."""
    gds: bool = False
    """Install GPUDirect Storage."""
    hwe_kernel: bool = False
    """Move Ubuntu's generic kernel to the newer hardware enablement series."""
    expendable: Annotated[list[Word], OneOrMany] = []
    """Processes and containers, by name, that do not count as running work."""


class Containers(Section):
    enabled: Auto | bool = "auto"
    """`auto` is on where there is a GPU, and on a desktop only if Docker is already there."""
    docker: Literal["docker.io", "docker-ce"] = "docker.io"
    """The packaging to install where there is none."""
    default_runtime: bool = False
    """Make NVIDIA's runtime Docker's default."""
    users: Annotated[list[UserName], OneOrMany] = []
    """Who joins the `docker` group, which equals root."""

    @model_validator(mode="before")
    @classmethod
    def _from_switch(cls, value: object) -> object:
        return {"enabled": value} if value == "auto" else as_section(value)
