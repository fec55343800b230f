"""The `hostprep` command. Commands import what they need when they run, so that --help stays quick."""

import atexit
import gc
import io
import itertools
import sys
from typing import Annotated

import typer

from hostprep import __version__
from hostprep.cli import (
    bench,
    confirm,
    doctor,
    history,
    job,
    job_moving,
    job_replacing,
    job_starting,
    job_tunnels,
    model,
    prepare,
    push,
    remote,
    starter,
    top,
)
from hostprep.cli.exits import Exit
from hostprep.cli.terminal import print_error, print_json
from hostprep.errors import HostprepError, InputError, UnreachableError

app = typer.Typer(
    help="Takes plain Ubuntu GPU machines to a training run that keeps going.",
    epilog="Start with: hostprep init",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(epilog="Example: hostprep init my-cluster")(starter.init)
app.command(epilog="Example: hostprep plan -i hosts.ini --check")(prepare.plan)
app.command(epilog="Example: hostprep apply -i hosts.ini")(prepare.apply)
app.command(epilog="Example: sudo hostprep confirm")(confirm.confirm)
app.command(epilog="Example: hostprep doctor -i hosts.ini")(doctor.doctor)
app.command(epilog="Example: hostprep bench -i hosts.ini --save before.json")(bench.bench)
app.command(epilog="Example: hostprep history -i hosts.ini")(history.history)
app.command(epilog="Example: hostprep rollback -i hosts.ini")(history.rollback)
app.command(epilog="Example: hostprep top -i hosts.ini")(top.top)
app.command(epilog="Example: hostprep ssh node1 -i hosts.ini")(remote.ssh)
app.command(
    "exec",
    epilog="Example: hostprep exec -i hosts.ini -- df -h /data",
    context_settings={"allow_interspersed_args": False},  # the command's own options stay its own
)(remote.exec_)
app.command(epilog="Example: hostprep push corpus -i hosts.ini")(push.push)
job.app.command(epilog="Example: hostprep job run job/job.yaml")(job_starting.run)
job.app.command(epilog="Example: hostprep job start job/job.yaml -i hosts.ini")(job_starting.start)
job.app.command(epilog="Example: hostprep job restart job/job.yaml -i hosts.ini")(job_starting.restart)
job.app.command(epilog="Example: hostprep job replace example node2 -i hosts.ini")(job_replacing.replace)
job.app.command(epilog="Example: hostprep job status example -i hosts.ini")(job.status)
job.app.command(epilog="Example: hostprep job checkpoints example -i hosts.ini")(job.checkpoints)
job.app.command(epilog="Example: hostprep job fetch example results -i hosts.ini")(job.fetch)
job.app.command(epilog="Example: hostprep job logs example -i hosts.ini -f")(job.logs)
job.app.command(epilog="Example: hostprep job stop example -i hosts.ini")(job.stop)
job.app.command(epilog="Example: hostprep job remove example -i hosts.ini")(job.remove)
job.app.command(epilog="Example: hostprep job logs example -i hosts.ini -n 2000 | hostprep job explain -")(
    job.explain
)
job.app.command(epilog="Example: hostprep job forward example 8888 -i hosts.ini")(job_tunnels.forward)
job.app.command(epilog="Example: hostprep job tensorboard example -i hosts.ini")(job_tunnels.tensorboard)
job.app.command("import", epilog="Example: hostprep job import train.dstack.yml > job.yaml")(
    job_moving.import_
)
job.app.command(epilog="Example: hostprep job export job/job.yaml --to ray --out on-ray")(job_moving.export)
app.add_typer(job.app, name="job")
app.add_typer(model.app, name="model")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"hostprep {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    # Most objects come from imports and last to the end, so looking for garbage among them is wasted time.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    # A file's accents must not end a run on a terminal that knows only ASCII.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="hostprep")
    except HostprepError as error:
        print_error(error.message, error.remedy)
        if "--json" in itertools.takewhile("--".__ne__, sys.argv):
            print_json(error={"message": error.message, "remedy": error.remedy})
        sys.exit(
            {InputError: Exit.BAD_INPUT, UnreachableError: Exit.UNREACHABLE}.get(type(error), Exit.FAILED)
        )
