"""bench's figures as they are saved, for a later run to compare with."""

import json
import math
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hostprep.atomic import replace_file
from hostprep.config.textfile import read_text
from hostprep.errors import HostprepError, InputError, NewerFormatError
from hostprep.protocol.bench import TESTS, BenchResults, no_results
from hostprep.protocol.formats import parse_versioned

VERSION = 1
_MOST_BYTES = 2**28
_WRITES_THEM = "`hostprep bench --save FILE` writes such files."


def fields_of(results: BenchResults) -> dict[str, Any]:
    measurements = [
        {"test": test, "of": label, "value": value, "unit": TESTS[test][0]}
        for test, values in results["values"].items()
        for label, value in values.items()
    ]
    return {
        "device": results["device"],
        "devices": results["count"],
        "torch": results["torch"],
        "python": results["python"],
        "measurements": measurements,
    }


def require_savable(path: Path) -> None:
    """Before minutes are spent on measuring."""
    if not path.absolute().parent.is_dir():
        raise InputError(f"--save: there is no folder {path.parent}")
    if not os.access(path.parent, os.W_OK | os.X_OK):
        raise InputError(f"--save: you may not write in {path.absolute().parent}")
    if path.exists():
        try:
            read_run(path)
        except InputError:
            problem = f"{path} is there, and is not a run of bench"
            raise InputError(problem, "Give --save another name.") from None


def save_run(path: Path, fleet: Mapping[str, BenchResults]) -> None:
    hosts = [{"name": name, **fields_of(results)} for name, results in fleet.items()]
    text = json.dumps({"version": VERSION, "time": round(time.time()), "hosts": hosts}, indent=1)
    try:
        replace_file(path, text.encode())
    except OSError as error:
        raise HostprepError(f"cannot save {path}: {error.strerror}") from None


def read_run(path: Path) -> dict[str, BenchResults]:
    text = read_text(path, _MOST_BYTES)
    try:
        return {host["name"]: _results(host) for host in parse_versioned(text, str(path), VERSION)["hosts"]}
    except HostprepError as error:
        remedy = error.remedy if isinstance(error, NewerFormatError) else _WRITES_THEM
        raise InputError(error.message, remedy) from None
    except (KeyError, OverflowError, RecursionError, TypeError, ValueError):
        raise InputError(f"{path} is not a run of bench", _WRITES_THEM) from None


def _results(host: dict[str, Any]) -> BenchResults:
    results = no_results()
    results["device"], results["count"] = host["device"], int(host["devices"])
    for each in host["measurements"]:
        if not 0 <= each["value"] < math.inf:
            raise ValueError(each["value"])
        results["values"].setdefault(each["test"], {})[each["of"]] = float(each["value"])
    return results
