"""What a job takes from outside its file: a Python environment and secrets."""

import hashlib
import os
import posixpath
import re
from dataclasses import dataclass
from pathlib import Path

from hostprep.config.catalog import Catalog
from hostprep.config.job import Job
from hostprep.errors import InputError
from hostprep.node.probe.hardware import pci_gpus
from hostprep.node.probe.nvml import nvml
from hostprep.node.snapshot import Snapshot

_TORCH = re.compile(r"torch(vision|audio)?(?![\w.-])", re.IGNORECASE)
_CHOOSES_ITS_SOURCE = re.compile(r"-[if]\b|--(index-url|extra-index-url|find-links|no-index)|torch\b.*[+@]")


@dataclass(frozen=True)
class Build:
    requirements: list[str]
    torch: list[str]  # pip's arguments for a build that comes first, where PyPI's does not suit the node

    @classmethod
    def of(cls, requirements: list[str], snapshot: Snapshot, catalog: Catalog) -> "Build":
        named = [line.partition(" --")[0] for line in requirements if _TORCH.match(line)]
        needs_torch = named or any(line.startswith(("accelerate", "deepspeed")) for line in requirements)
        is_open = needs_torch and not any(map(_CHOOSES_ITS_SOURCE.match, requirements))
        if is_open and (build := _torch_build(snapshot, catalog)):
            return cls(requirements, [f"--index-url={catalog.torch.url}/{build}", *(named or ["torch"])])
        return cls(requirements, [])

    @property
    def listed(self) -> str:
        return "".join(f"{line}\n" for line in self.requirements)

    def name(self, python_version: str) -> str:
        """Jobs with the same build share an environment, and a changed build never alters one."""
        digest = hashlib.sha256("\n".join(self.requirements + self.torch).encode()).hexdigest()
        return f"py{python_version}-{digest[:12]}"


def _torch_build(snapshot: Snapshot, catalog: Catalog) -> str:
    gpus, driver = snapshot[pci_gpus], snapshot[nvml]["driver"]
    if driver is None:
        is_rocm = any(gpu["vendor"] == "amd" and gpu["device"][2:] in catalog.amd for gpu in gpus)
        return catalog.torch.rocm if is_rocm else ""
    names = (catalog.generation_of(gpu["device"]) for gpu in gpus if gpu["vendor"] == "nvidia")
    cards = [card for name in names if name and (card := catalog.generations[name]).torch]
    is_new_enough = int(driver.partition(".")[0]) >= catalog.torch.driver
    if not cards or (is_new_enough and all(card.cuda >= catalog.torch.cuda for card in cards)):
        return ""
    return max(cards, key=lambda card: card.oldest).torch


def interpreters_at(python: str) -> list[str]:
    """`python:` names an interpreter, or the prefix that has one."""
    return [python, posixpath.join(python, "bin/python")]


def user_folder(xdg_variable: str, default: str) -> Path:
    return Path(os.environ.get(xdg_variable) or Path.home() / default) / "hostprep"


def require_runtime(job: Job, from_step: int | None) -> None:
    if from_step and not job.settings.runtime:
        raise InputError(f"{job.path}: --from-step needs the runtime", "Remove `runtime: false`.")


def require_secrets(job: Job) -> None:
    if missing := [name for name in job.settings.all_secrets if not os.environ.get(name)]:
        raise InputError(
            f"{job.path}: the secret {missing[0]} is not set in your environment",
            f"Export it first. Under sudo, pass it on with `sudo --preserve-env={missing[0]}`.",
        )
