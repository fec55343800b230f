"""bench's figures in a terminal."""

from collections.abc import Mapping

from rich.table import Table
from rich.text import Text

from hostprep.bench.verdicts import NETWORK, ByHost, earlier_values, figure_text
from hostprep.cli import findings_text
from hostprep.cli.terminal import out, say, styled
from hostprep.node.checks.findings import Findings
from hostprep.protocol.bench import CPU, TESTS, BenchResults
from hostprep.wording import some_of


def show(findings: dict[str, Findings], results: ByHost, earlier: ByHost) -> None:
    machines: dict[str, list[str]] = {}
    for name, each in results.items():
        if model := each["device"]:
            device = "No GPU, so the CPU and gloo" if model == CPU else f"{each['count']}x {model}"
            machines.setdefault(f"{device}, with torch {each['torch']} in {each['python']}", []).append(name)
    for machine, names in machines.items():
        say((f"{machine}: ", "dim"), some_of(names))
    tests = [test for test in TESTS if any(test in each["values"] for each in results.values())]
    if len(findings) > 1 and tests:
        table = Table("", box=None, pad_edge=False, collapse_padding=True)
        for test in tests:
            table.add_column(f"{test}\n{TESTS[test][0]}", justify="right")
        for name, each in results.items():
            cells = (_cell(test, each, findings[name], earlier.get(name)) for test in tests)
            table.add_row(styled(name), *cells)
        out.print(table, width=max(out.width, 200))
        say(("Each host's slowest GPU or volume, and its best partner.\n", "dim"))
    findings_text.show(findings)


def _figure(test: str, values: Mapping[str, float]) -> float:
    return (max if test == NETWORK else min)(values.values(), default=0)


def _cell(test: str, results: BenchResults, findings: Findings, earlier: BenchResults | None) -> Text:
    if test not in results["values"]:
        return styled("-")
    now = _figure(test, results["values"][test])
    before = _figure(test, earlier_values(test, results, earlier))
    status = findings[f"bench.{test}"].status
    style = "" if status == "pass" else findings_text.STYLES[status]
    return styled((figure_text(now), style), (f" {now / before - 1:+.0%}" if before else "", "dim"))
