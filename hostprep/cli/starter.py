"""`init`."""

from pathlib import Path
from typing import Annotated

import typer

from hostprep.cli.terminal import say
from hostprep.errors import InputError


def init(
    folder: Annotated[
        Path, typer.Argument(metavar="[DIR]", help="Default: this folder.", show_default=False)
    ] = Path(),
) -> None:
    """Write a commented hostprep.yaml, an inventory and an example job. Files that exist are kept."""
    from hostprep.assets import STARTER

    for source in sorted(STARTER.rglob("*")):
        if source.is_file() and "__pycache__" not in source.parts:
            target = folder / source.relative_to(STARTER)
            is_new = _create(target, source.read_bytes())
            say(("wrote ", "green") if is_new else ("kept  ", "yellow"), str(target))
    inventory = folder / "hosts.ini"
    say(f"\nNext: list your machines in {inventory}, then run `hostprep plan -i {inventory}`.")
    say("For this machine, use --local in place of -i.")


def _create(path: Path, content: bytes) -> bool:
    if path.exists() or path.is_symlink():
        return False
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}", "Name another folder.") from None
    return True
