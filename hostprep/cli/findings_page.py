"""doctor's findings as one HTML page, which runs no script and loads nothing."""

import time
from dataclasses import asdict
from pathlib import Path

from hostprep import __version__
from hostprep.assets import render
from hostprep.cli.findings_text import PROBLEMS, STYLES, severity, tally, worst
from hostprep.cli.terminal import printable
from hostprep.errors import InputError
from hostprep.fleet.redaction import redacted
from hostprep.node.checks.findings import Findings


def write(path: Path, by_host: dict[str, Findings]) -> None:
    hosts = [
        {
            "name": name,
            "worst": worst(findings),
            "tally": tally(verdict.status for verdict in findings.values()),
            "findings": {
                check: redacted(asdict(verdict))
                for check, verdict in sorted(findings.items(), key=lambda item: severity(item[1]))
            },
        }
        for name, findings in sorted(by_host.items(), key=lambda item: list(STYLES).index(worst(item[1])))
    ]
    looked_at = (check for found in by_host.values() for check, v in found.items() if v.status != "skip")
    text = render(
        "doctor.html.j2",
        hosts=hosts,
        checks=list(dict.fromkeys(looked_at)),
        problems=PROBLEMS,
        tally=tally(map(worst, by_host.values())),
        made=time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime()),
        version=__version__,
    )
    try:
        path.write_text(printable(text), encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}", "Give --html another file.") from None
