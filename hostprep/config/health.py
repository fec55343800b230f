"""The `doctor` and `monitoring` sections of hostprep.yaml."""

import fnmatch
import math
from contextlib import suppress
from typing import Annotated

from pydantic import AfterValidator, Field

from hostprep.config.access import Cidr
from hostprep.config.textfile import did_you_mean
from hostprep.config.values import Count, NoneAsEmpty, OneOrMany, Section, Switchable, Text
from hostprep.node.checks.check_policy import THRESHOLDS
from hostprep.protocol.bench import TESTS


def _check(pattern: str) -> str:
    # Importing every check would take a fifth of a short command's time.
    from hostprep.node.checks import fleet
    from hostprep.node.checks.registry import CHECKS, FILE_CHECKS

    ids = [*CHECKS, *FILE_CHECKS, *fleet.TRAITS, *fleet.OTHERS, "jobs.together"]
    ids += [f"bench.{test}" for test in TESTS]
    if not (fnmatch.filter(ids, pattern) or pattern.startswith("drift.")):
        raise ValueError(f"{pattern!r} matches no check. {did_you_mean(pattern, ids)}".strip())
    return pattern


def _threshold(name: str) -> str:
    if name not in THRESHOLDS:
        raise ValueError(f"there is no threshold {name!r}. {did_you_mean(name, list(THRESHOLDS))}".strip())
    return name


def _amount(text: str) -> str:
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return text
    raise ValueError(f"{text!r} is not a number from 0 up")


Thresholds = dict[Annotated[Text, AfterValidator(_threshold)], Annotated[Text, AfterValidator(_amount)]]


class Doctor(Section):
    silence: Annotated[list[Annotated[Text, AfterValidator(_check)]], OneOrMany] = []
    """Checks that show as `skip` and hold no job back: ids, or patterns such as `kernel.*`."""
    thresholds: Annotated[Thresholds, NoneAsEmpty] = {}
    """Values in place of [the usual ones](#thresholds)."""
    gpus: Annotated[Count, Field(ge=1)] | None = None
    """How many GPUs the host should have, so that one that has left the PCI bus is missed."""


class Monitoring(Switchable):
    enabled: bool = True
    """node_exporter, with doctor's findings and the jobs' progress. Off unless the section is there."""
    allow_from: Annotated[list[Cidr], OneOrMany] = []
    """Addresses or networks that may scrape. With none, the exporters listen on loopback alone."""
    dcgm: bool = False
    """Run NVIDIA's DCGM exporter too, from NVIDIA's repository."""
    tools: bool = False
    """Install nvtop, iotop, sysstat and iftop."""
