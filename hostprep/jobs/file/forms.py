"""The forms in which a job file's values may be written."""

import posixpath
import re
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator

from hostprep.config.textfile import did_you_mean
from hostprep.config.values import (
    Count,
    NodePath,
    NoneAsEmpty,
    OffAsNone,
    OneOrMany,
    Positive,
    Seconds,
    Text,
    VariableName,
    Word,
    matching,
)
from hostprep.node.checks.launch_health import PREFLIGHT_CHECKS
from hostprep.node.jobs import requirements
from hostprep.node.jobs.causes.names import LOGGED, UNKNOWN
from hostprep.node.jobs.preflight import OWN_CHECKS
from hostprep.protocol.job_options import Action

FIT_CHECK = "fit"
_BUCKETS = ("s3", "gs")


def _one_of(names: list[str], what: str) -> AfterValidator:
    def check(value: str) -> str:
        if value not in names:
            hint = did_you_mean(value, names) or f"They are {', '.join(names)}."
            raise ValueError(f"{value!r} is not {what}. {hint}")
        return value

    return AfterValidator(check)


def _copy_target(value: str) -> str:
    if re.search(r"://[^/]*@|,\w*(secret|pass|key|token)\w*=", value):
        raise ValueError("it holds a credential; list rclone's variables for that in `secrets` instead")
    if url := re.fullmatch(r"(\w+)://(.*)", value):
        if url[1] not in _BUCKETS:
            raise ValueError(
                f"rclone has no {url[1]}:// addresses; name a remote of its own, as in remote:path"
            )
        if not url[2].partition("/")[0]:
            raise ValueError(f"it names no bucket; write {url[1]}://BUCKET/PATH")
    if value.startswith("~"):
        raise ValueError("write the home folder out in full")
    return value


def _index(value: str) -> str:
    if re.match(r"\w+://[^/]*@", value):
        raise ValueError("its password would show in plans; put it in root's ~/.netrc on the nodes")
    if not re.fullmatch(r"(https?|file)://\S+", value):
        raise ValueError(f"{value!r} is not a URL such as https://pypi.example/simple")
    return value


def _names_a_secret(value: str) -> str:
    if not re.fullmatch(r"\$?[A-Za-z_][A-Za-z0-9_]*", value):
        raise ValueError("its address is a secret: export it as SLACK_WEBHOOK, and write that name here")
    return value.removeprefix("$")


def _pattern(value: str) -> str:
    if "**" in value:
        raise ValueError("`**` is not supported; write one `*` for each level of folders")
    if value.startswith("~") or re.search(
        r"\$\{?(?!HOSTPREP_OUTPUT_DIR\b)[A-Z_]|.\$\{?HOSTPREP_OUTPUT_DIR", value
    ):
        raise ValueError("only $HOSTPREP_OUTPUT_DIR is expanded, at the beginning; write the rest out")
    if set(posixpath.normpath(value).split("/")) <= {"", ".", "..", "*"}:
        raise ValueError(f"{value!r} would take in the job's code; name a file, a folder or a pattern")
    return value


def _resume_argument(value: str) -> str:
    if unknown := re.search(r"\{(?!(checkpoint|name)\})\w+\}", value):
        raise ValueError(f"{unknown[0]} is not known; hostprep fills in {{checkpoint}} and {{name}}")
    return value


def _not_a_line(value: object) -> object:
    if isinstance(value, str) and " " in value:
        raise ValueError("write each argument as an item of a list, such as [--resume, '{checkpoint}']")
    return value


def _placeholder_as_text(value: object) -> object:
    """Without quotes, YAML reads {checkpoint} as a mapping."""
    is_placeholder = isinstance(value, dict) and len(value) == 1 and not any(value.values())
    return f"{{{next(iter(value))}}}" if is_placeholder and isinstance(value, dict) else value


Pattern = Annotated[Word, AfterValidator(_pattern)]
_ResumeArgument = Annotated[Text, AfterValidator(_resume_argument), BeforeValidator(_placeholder_as_text)]
ResumeArguments = Annotated[list[_ResumeArgument], OneOrMany, BeforeValidator(_not_a_line)]
Index = Annotated[Text, AfterValidator(_index)]
Deadline = Annotated[Seconds | None, OffAsNone]
_CAUSE = _one_of([cause.name for cause in (*LOGGED, UNKNOWN)], "a cause")
_CHECK = _one_of(
    [*PREFLIGHT_CHECKS, *OWN_CHECKS, FIT_CHECK, requirements.CHECK, "all"], "a check that holds a job back"
)

FORMS = {
    "switch": bool,
    "count": Count,
    "count above 0": Positive | None,
    "count or off": Annotated[Positive | None, OffAsNone],
    "seconds": Seconds,
    "paths": Annotated[list[NodePath], OneOrMany],
    "patterns": Annotated[list[Pattern], OneOrMany],
    "variables": Annotated[list[VariableName], OneOrMany],
    "secret": Annotated[Text, AfterValidator(_names_a_secret)] | None,
    "image": Annotated[Text, matching(r"\w[\w.:/@-]*", "an image such as pytorch/pytorch:latest")] | None,
    "actions": Annotated[dict[Annotated[Text, _CAUSE], Action], NoneAsEmpty],
    "checks": Annotated[list[Annotated[Text, _CHECK]], OneOrMany],
    "copy target": Annotated[Word, AfterValidator(_copy_target)] | None,
}
