"""`job import` and `job export`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from hostprep.cli.job import JobFile
from hostprep.cli.job_starting import Config
from hostprep.cli.terminal import err, say


class ExportTarget(StrEnum):
    RAY = "ray"
    KUBERAY = "kuberay"


def import_(
    task: Annotated[Path, typer.Argument(metavar="FILE", help="A dstack task.", show_default=False)],
) -> None:
    """Print a dstack task as a job file, to be saved beside it. What does not carry over goes to stderr."""
    from hostprep.jobs.importers.dstack.importing import import_task

    imported = import_task(task)
    typer.echo(imported.text.encode(), nl=False)  # UTF-8, whatever the terminal speaks
    _list(imported.remarks)


def export(
    job_file: JobFile,
    target: Annotated[
        ExportTarget, typer.Option("--to", help="Where the job is to run.", show_default=False)
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.", show_default=False)],
    storage: Annotated[
        str | None,
        typer.Option(
            metavar="PATH",
            help="A folder that all workers share. Default: inside an absolute output_dir; "
            "else ~/hostprep on Ray, and /data on KubeRay.",
        ),
    ] = None,
    gpus: Annotated[
        int | None,
        typer.Option(min=0, help="GPUs on each node; 0 is for CPUs. Default: by the job, or by Ray's nodes."),
    ] = None,
    ray_data: Annotated[
        bool, typer.Option("--ray-data", help="Read the recipe's files through Ray Data, as URLs always are.")
    ] = False,
    image: Annotated[
        str | None,
        typer.Option(metavar="TAG", help="On KubeRay, the name under which you will push the image."),
    ] = None,
    config: Config = None,
) -> None:
    """Write a folder that runs the job on Ray Train, with the same sealed checkpoints and resume."""
    from hostprep.config.loading import load_settings
    from hostprep.jobs.file.loading import load_job
    from hostprep.jobs.targets.ray.exporting import export_job
    from hostprep.jobs.targets.ray.options import ExportOptions

    policy = load_settings(config).config.check_policy
    options = ExportOptions(target is ExportTarget.KUBERAY, storage, gpus, ray_data, image, policy)
    exported = export_job(load_job(job_file), options, out)
    _list(exported.remarks)
    say(f"Wrote {out}. Checkpoints go to {exported.output_dir}. Next:")
    for step in exported.next_steps:
        say(step, indent=2, wrap=False)


def _list(remarks: list[tuple[str, str]]) -> None:
    if remarks:
        say(("Not carried over as it was:", "yellow"), to=err)
    for subject, reason in remarks:
        say((f"{subject}: ", "bold"), reason, indent=2, hang=2, to=err)
