"""A trial must not overwrite another's results, or resume from its checkpoints."""

import itertools
import posixpath
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

from hostprep.config.yamlfile import Location
from hostprep.errors import InputError
from hostprep.protocol.checkpoint_folder import TRIALS_SUFFIX

_KEYS = ("args", "command", "env", "setup", "resume", "outputs")
_WRITES = r"-*(?:\w+\.)*(?:(?:out|output|save|ckpt|checkpoints?|results?)|(?:default_root|work)(?=[-_]))"
_NAMES_A_FOLDER = re.compile(rf"{_WRITES}[-_]?(?:dir|path|folder)", re.IGNORECASE)
# With a slash in its value, since `--save 500` and `--output json` name no place.
_MAY_NAME_ONE = re.compile(r"-+(?:out|output|save)")


def swept_folder(output_dir: str) -> str | None:
    """For a trial's output folder, the one that its job file names."""
    above = posixpath.dirname(output_dir)
    return above.removesuffix(TRIALS_SUFFIX) if above.endswith(TRIALS_SUFFIX) else None


def on_another_volume(output_dir: str) -> InputError:
    folder = swept_folder(output_dir)
    return InputError(
        f"{output_dir} would not be on the volume of {folder}",
        f"In the job file, set output_dir to a folder inside it, such as {folder}/exp.",
    )


def keep_apart(
    written: dict[str, Any],
    trial: dict[str, Any],
    typed: Collection[Location],
    where: Callable[[Location], str],
    shares_workdir: bool,
) -> None:
    """Give the trial its own `output_dir`. What is `typed` with --set is taken to be its own already."""

    def is_shared(path: str) -> bool:
        is_outside = posixpath.normpath(path).startswith(("/", ".."))
        return (shares_workdir or is_outside) and "$" not in path and not path.startswith("/dev/null")

    places = [posixpath.normpath(path) for path in _places(written) if is_shared(path)]
    as_written = {word for _, text in _texts(written) for word in _words(text)}
    for location, text in _texts(trial):
        for word in filter(as_written.__contains__, () if location in typed else _words(text)):
            if is_shared(word) and any(f"{posixpath.normpath(word)}/".startswith(f"{at}/") for at in places):
                key = ".".join(map(str, location))
                raise InputError(
                    f"{where(location)}: {key} names {word}, where every trial would write",
                    "Write ${HOSTPREP_OUTPUT_DIR} there (in args, with `expand: HOSTPREP_OUTPUT_DIR`), "
                    f"or give each trial its own with --set {key}=...",
                )
    folder = trial.get("output_dir")
    if isinstance(folder, str) and is_shared(folder) and ("output_dir",) not in typed:
        # Not inside it: the job itself may empty its folder, and takes all in there for its own.
        folder = posixpath.normpath(folder)
        folder += "/output" if posixpath.basename(folder) in ("", ".", "..") else ""
        trial["output_dir"] = f"{folder}{TRIALS_SUFFIX}/{trial['name']}"


def _places(job: dict[str, Any]) -> Iterator[str]:
    """Where the job file says that the job writes."""
    if isinstance(job.get("output_dir"), str):
        yield job["output_dir"]
    words: list[str] = []
    for location, text in _texts(job):
        if (
            location[0] == "outputs"
            or location == ("resume", "checkpoints")
            or (location[0] == "env" and _NAMES_A_FOLDER.fullmatch(str(location[-1])))
        ):
            yield text
        elif location[0] != "resume":
            words += _words(text)[1:]
    for flag, value in itertools.pairwise(words):
        is_place = _NAMES_A_FOLDER.fullmatch(flag) or (_MAY_NAME_ONE.fullmatch(flag) and "/" in value)
        if is_place and not value.startswith("-"):
            yield value


def _words(text: str) -> list[str]:
    """The whole, which may be a path with spaces, and then the words of a shell line."""
    return [text, *filter(None, re.split(r"""[\s=,;'"()>&|]+""", text))] if text else []


def _texts(job: dict[str, Any]) -> Iterator[tuple[Location, str]]:
    def within(location: Location, value: object) -> Iterator[tuple[Location, str]]:
        if isinstance(value, dict | list):
            for step, inner in value.items() if isinstance(value, dict) else enumerate(value):
                yield from within((*location, step), inner)
        elif value not in (None, ""):
            yield location, str(value)

    for key in _KEYS:
        yield from within((key,), job.get(key))
