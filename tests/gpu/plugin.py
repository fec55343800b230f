"""The pytest plugin of `scripts/test --gpu`: its time limit, and a report that is written after each test."""

import json
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import pytest

_MOST_FOR_ONE_TEST = 0.4  # of the time, so that one hang leaves some for the others


def pytest_addoption(parser):
    parser.addoption("--gpu-run", type=json.loads, help="what tests/gpu/__main__.py has found and was asked")


def pytest_configure(config):
    config.pluginmanager.register(GpuRun(**config.getoption("--gpu-run")), "gpu-run")


@dataclass
class Result:
    outcome: str = "not run"
    seconds: float = 0
    figures: list[str] = field(default_factory=list)
    failure: str = ""
    output: str = ""


class GpuRun:
    def __init__(self, header, report, is_rehearsal, began, seconds):
        self._header, self._path, self._is_rehearsal = header, Path(report), is_rehearsal
        self._began, self._seconds = began, seconds
        self._results = {}  # by test

    @property
    def _left(self):
        return self._began + self._seconds - time.time()

    @pytest.fixture
    def is_rehearsal(self):
        return self._is_rehearsal

    def pytest_collection_finish(self, session):
        for item in session.items:
            self._results[item.nodeid] = Result()
        self._path.write_text(self._text())

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item):
        limit = max(1, min(self._left, self._seconds * _MOST_FOR_ONE_TEST))
        item.add_marker(pytest.mark.timeout(limit), append=False)
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self):
        if self._left < 1:
            pytest.fail(f"the {self._seconds} s were spent before it began", pytrace=False)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self):
        report = yield
        if report.skipped and not self._is_rehearsal:
            report.outcome, report.longrepr = "failed", f"on a card nothing may be skipped: {report.longrepr}"
        return report

    def pytest_runtest_logreport(self, report):
        result = self._results[report.nodeid]
        result.seconds += report.duration
        result.output = report.capstdout  # a job's comes when it is cleared away
        if report.when == "call" or not report.passed:
            result.outcome = report.outcome
            result.figures = [f"{name}: {value}" for name, value in report.user_properties]
        if report.skipped:
            result.figures.append(report.longrepr[2].removeprefix("Skipped: "))
        if report.failed:
            result.failure += report.longreprtext
        self._path.write_text(self._text())

    def pytest_terminal_summary(self, terminalreporter):
        terminalreporter.write_line(f"\n{self._text(with_failures=False)}\nThe report is in {self._path}.")

    def _text(self, with_failures=True):
        counts = Counter(result.outcome for result in self._results.values())
        tally = ", ".join(f"{count} {outcome}" for outcome, count in counts.items()) or "No test ran"
        lines, failures = [*self._header, "", f"{tally} in {time.time() - self._began:.0f} s", ""], []
        for test, result in self._results.items():
            name = test.partition("::")[2]
            lines.append(f"{result.outcome:8}{result.seconds:4.0f} s  {name}")
            lines += (f"{'':18}{figure}" for figure in result.figures)
            if result.failure and with_failures:
                failures += ["", f"== {name}", result.failure, result.output]
        return "\n".join([*lines, *failures]) + "\n"
