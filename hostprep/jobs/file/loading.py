"""Reading a job file, and the files that it names."""

import re
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from hostprep.config.loading import Settings
from hostprep.config.textfile import did_you_mean, read_text, suggest_file
from hostprep.config.validation import validate
from hostprep.config.yamlfile import Document, read_yaml
from hostprep.errors import InputError
from hostprep.jobs.file.accelerate_file import read_accelerate_file
from hostprep.jobs.file.deepspeed_file import DeepSpeedFile, section
from hostprep.jobs.file.exposure import exposures
from hostprep.jobs.file.overrides import Overrides
from hostprep.jobs.file.resumability import can_resume
from hostprep.jobs.file.schema import CheckpointSettings, Job, JobFile, Pip
from hostprep.models.strategies import AUTO, PRESETS
from hostprep.protocol.recipe_settings import packages_for
from hostprep.runtime.versions import tested_requirement

_USUAL_REQUIREMENTS = ["torch", "transformers", "accelerate"]
_MOST_INCLUDES = 10


def load_job(path: Path, overrides: Overrides | None = None) -> Job:
    overrides = overrides or Overrides()
    return replace(job_from(overrides.applied_to(read_yaml(path)), path), overrides=overrides)


def job_from(document: Document, path: Path) -> Job:
    settings = validate(JobFile, document.data, document.where)
    command = [*settings.command, *settings.args] if settings.command else []
    for exposure in exposures(settings.all_secrets, settings.setup, command, settings.expand):
        name = exposure.secret
        raise InputError(
            f"{document.where((exposure.key,))}: {exposure.key}: {name} is a secret, and {exposure.how}, "
            "which every user of the node can read",
            f'Have the program read the variable, as with os.environ["{name}"], or pipe it in: '
            f'`printf %s "${name}" | PROGRAM`. If it is no secret, move it from `secrets` to `env`.',
        )
    folder = path.absolute().parent
    # An absolute script is one that is already on the node.
    if settings.script and not settings.script.startswith("/") and not settings.setup:
        script = _existing(document, "script", folder / settings.script)
        if not script.parent.resolve().is_relative_to(folder.resolve()):
            raise InputError(
                f"{document.where(('script',))}: {settings.script} is outside the job file's folder",
                "Only that folder is copied to the node: move the job file up to the project's root.",
            )
    own = None
    if settings.accelerate is not None and (not settings.setup or (folder / settings.accelerate).is_file()):
        own = read_accelerate_file(_existing(document, "accelerate", folder / settings.accelerate), settings)
    job = Job(settings, folder / path.name, None, _deepspeed_file(document, settings, folder, own or {}), own)
    idle = settings.checkpoints.model_copy(update={"copy_to": None})  # which gets any job's results
    if idle != CheckpointSettings() and not settings.resume_option and can_resume(job) is False:
        raise InputError(
            f"{document.where(('checkpoints',))}: checkpoints would have no effect: the script trains with "
            "no transformers.Trainer, Lightning or hostprep_loop.Loop",
            "Remove it, or say where the script saves and how it resumes: `resume: {checkpoints, args}`.",
        )
    return replace(job, requirements=_requirements(document, job))


def _existing(document: Document, key: str, path: Path, remedy: str = "") -> Path:
    if not path.is_file():
        problem = f"{document.where((key,))}: {key}: there is no file {path}"
        raise InputError(problem, remedy or suggest_file(path))
    return path


def _requirements(document: Document, job: Job) -> list[str] | None:
    settings, folder = job.settings, job.folder
    if settings.python is not None or settings.image is not None:
        return None
    if isinstance(settings.requirements, str):
        lines = _requirement_lines(_existing(document, "requirements", folder / settings.requirements))
    elif settings.requirements is not None:
        lines = list(settings.requirements)
    elif (folder / "requirements.txt").is_file():
        lines = _requirement_lines(folder / "requirements.txt")
    else:
        lines = [] if settings.command or settings.recipe else list(_USUAL_REQUIREMENTS)
    for line in lines:
        if re.match(r"(-e\s*|--editable[ =])?\.|-[rc]\b|--(requirement|constraint)\b", line):
            raise InputError(
                f"{document.where(('requirements',))}: requirements: {line!r} refers to a local file",
                "The environment is built apart from the job's folder. List packages by name or URL; "
                "the job's own code is importable as it is.",
            )
    # hostprep's launcher and DeepSpeed's op builder, which the script itself may never import.
    needed = [] if settings.command else ["accelerate"]
    if job.uses_deepspeed:
        needed += ["deepspeed", "ninja"]
    if recipe := settings.recipe:
        needed = packages_for(recipe.method, recipe.report_to, recipe.trainer) + needed
    named = {re.split(r"[^\w.-]", line)[0].lower() for line in lines}
    added = [tested_requirement(name) if recipe else name for name in needed if name not in named]
    return _pip_options(settings.pip) + lines + added


def _pip_options(pip: Pip) -> list[str]:
    index = [f"--index-url {pip.index}"] if pip.index else []
    if pip.wheelhouse:
        return [*(index or ["--no-index"]), f"--find-links {PurePosixPath(pip.wheelhouse).as_uri()}"]
    return index


def _requirement_lines(path: Path, depth: int = 0) -> list[str]:
    if depth > _MOST_INCLUDES:
        raise InputError(f"{path} includes itself")
    lines = []
    for raw in read_text(path).replace("\\\n", " ").splitlines():
        line = re.sub(r"(^|\s)#.*", "", raw).strip()
        if included := re.fullmatch(r"(?:-r|--requirement)[ =]*(\S+)", line):
            lines += _requirement_lines(path.parent / included[1], depth + 1)
        elif line:
            lines.append(line)
    return lines


def _deepspeed_file(
    document: Document, settings: JobFile, folder: Path, accelerate: dict[str, Any]
) -> DeepSpeedFile | None:
    named, known = settings.deepspeed, [*PRESETS, AUTO]
    if named is None and accelerate.get("distributed_type") == "DEEPSPEED":
        if not (inner := section(accelerate, "deepspeed_config").get("deepspeed_config_file")):
            return DeepSpeedFile.from_accelerate(str(folder / str(settings.accelerate)), accelerate)
        # An absolute one may be on the node alone, but a recipe has to know its stage.
        if settings.recipe or not str(inner).startswith("/"):
            return DeepSpeedFile.read(_existing(document, "accelerate", folder / str(inner)))
    if named is None or named in known:
        return None
    presets = did_you_mean(named, known) or f"The presets are {', '.join(known)}."
    remedy = "" if named.endswith(".json") else presets
    return DeepSpeedFile.read(_existing(document, "deepspeed", folder / named, remedy))


def listed_jobs(settings: Settings) -> list[Job]:
    """Those that hostprep.yaml names under `jobs`."""
    jobs: dict[str, Job] = {}
    for index, name in enumerate(settings.config.jobs):
        where = settings.document.where(("jobs", index))
        path = (settings.path or Path()).parent / Path(name).expanduser()
        if not path.is_file():
            raise InputError(f"{where}: the job file {path} does not exist", suggest_file(path))
        job = load_job(path)
        if jobs.setdefault(job.settings.name, job) is not job:
            raise InputError(f"{where}: a second job is named {job.settings.name!r}", "Rename one.")
    return list(jobs.values())
