"""The schema of a dstack task, as far as an import has to understand it."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, create_model

from hostprep.config.values import NoneAsEmpty, OffAsNone, OneOrMany, Positive, Seconds, Section, Text, Word

_FOR_THE_CLOUD = "hostprep rents no machines"
# Keys that have no counterpart, and what to do instead.
NOT_CARRIED = {
    "python": "the node's own Python is used; name another environment with `python:`",
    "nvcc": "have `hostprep apply` install the CUDA toolkit",
    "docker": "the job gets no Docker daemon of its own",
    "privileged": "the job runs without privileges",
    "user": "the job runs as training.user; name an existing user with `user:`",
    "registry_auth": "run `docker login` on the nodes as the job's user",
    "ports": "reach them through `ssh -L`, or open them with access.firewall.allow",
    "max_duration": "NOTHING ENDS THE JOB AFTER THAT TIME; run `hostprep job stop` from a timer",
    "utilization_policy": "a job that hangs is restarted after its `deadlines`; an idle one is not ended",
    "schedule": "run `hostprep job restart` from a timer",
    "startup_order": "all nodes start together",
    "single_branch": "the repository is cloned whole",
    **dict.fromkeys(("dstack", "home_dir", "setup"), "it is dstack's own"),
    **dict.fromkeys(
        (
            *("backends", "regions", "availability_zones", "instance_types", "reservation", "spot_policy"),
            *("max_price", "creation_policy", "idle_duration", "fleets", "instances", "tags"),
            *("backend_options", "priority"),
        ),
        _FOR_THE_CLOUD,
    ),
}


def _as_variables(value: object) -> object:
    """None stands for a name alone, whose value the caller's environment has."""
    if not isinstance(value, list):
        return value
    variables: dict[str, str | None] = {}
    for entry in value:
        if not isinstance(entry, str):
            raise ValueError("write each entry as NAME or NAME=VALUE, in quotes if it holds ': '")
        name, has_value, text = entry.partition("=")
        if name in variables:
            raise ValueError(f"{name} is there twice")
        variables[name] = text if has_value else None
    return variables


PathEntry = Word | dict[str, Text | None]


class Task(Section):
    type: Word
    name: Word | None = None
    commands: Annotated[list[Text], OneOrMany] = []
    shell: Word | None = None
    entrypoint: Word | None = None
    env: Annotated[dict[Word, Text | None], BeforeValidator(_as_variables), NoneAsEmpty] = {}
    nodes: Positive = 1
    groups: Any = None
    image: Word | None = None
    working_dir: Word | None = None
    repos: Annotated[list[PathEntry], OneOrMany, Field(max_length=1)] = []
    files: Annotated[list[PathEntry], OneOrMany] = []
    volumes: Annotated[list[Word | dict[str, Any]], OneOrMany] = []
    resources: Annotated[dict[str, Any], NoneAsEmpty] = {}
    retry: bool | dict[str, Any] | None = None
    stop_duration: Annotated[Seconds | None, OffAsNone] = None
    stop_criteria: Word = "all-done"


_OTHERS: dict[str, Any] = dict.fromkeys(NOT_CARRIED, (Any, None))
TaskFile = create_model("TaskFile", __base__=Task, **_OTHERS)
