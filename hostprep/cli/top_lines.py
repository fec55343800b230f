"""What `top` shows. Whatever is wrong has a `!` and whatever is idle the word, so colour only adds to it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Literal

from rich.text import Text

from hostprep.cli.job_reports import STATE_STYLES
from hostprep.cli.terminal import Piece, styled
from hostprep.fleet.failures import HostFailure
from hostprep.protocol.assignment import SPARE, UNAWARE, in_words, spares_left
from hostprep.protocol.job_spec import Replacement
from hostprep.protocol.job_state import ACTIVE
from hostprep.protocol.queue import shown_state
from hostprep.protocol.top import GpuSample, JobSample, Sample
from hostprep.wording import counted, duration_text, host_ranges

# A row for each GPU, for each node, or for each group of nodes that have the same to show.
Layout = Literal["gpus", "nodes", "groups"]

STALE_SECONDS = 7
_IDLE_LOAD, _HOT_WITHIN_DEGREES = 5, 3
_WRONG, _IDLE = "bold red", "yellow"
_BAR_WIDTH, _LONGEST_NAME, _GPUS_IN_A_ROW = 5, 14, 8
_JOB_ORDER = ("stale", "failed", "waiting", "running", "spare", "queued")
_OF_A_KIND_SHOWN = 3


@dataclass
class NodeView:
    name: str
    sample: Sample | None = None  # the latest
    failure: HostFailure | None = None  # since then
    silence: float = 0

    @property
    def is_current(self) -> bool:
        return self.sample is not None and self.failure is None and self.silence < STALE_SECONDS

    @property
    def gpus(self) -> list[GpuSample]:
        """Old figures are never shown."""
        return self.sample["gpus"] if self.sample and self.is_current else []

    @property
    def absence(self) -> str | None:
        if self.is_current:
            return None
        if self.sample is not None:
            return "stale"
        return self.failure.status if self.failure else "connecting"


def lines_of(nodes: Sequence[NodeView], layout: Layout, width: int, encoding: str) -> list[Text]:
    groups = _alike(nodes) if layout == "groups" else [[node] for node in nodes]
    names = [host_ranges([node.name for node in group]) for group in groups]
    name_width = min(max(len("HOST"), *map(len, names)), _LONGEST_NAME + max(width - 80, 0) // 2)
    heading = (
        "GPU       LOAD   MEMORY GiB  TEMP    POWER W  THROTTLE  OWNER"
        if layout == "gpus"
        else f"{'LOAD % OF EACH GPU':<{4 * _GPUS_IN_A_ROW}}  GiB TEMP    kW  OWNER"
    )
    lines = [_title(nodes), _row((f"{'HOST':<{name_width}} {heading}", "reverse"))]
    for name, group in zip(names, groups, strict=True):
        rows = _of_absent(group) if group[0].absence else _of_present(group, layout, encoding)
        if len(name) > name_width:  # cut short, two names could look the same
            lines.append(_row((name, "bold")))
            name = ""
        for label, row in zip_longest([name], rows, fillvalue=""):
            lines.append(_row((f"{label:<{name_width}} ", "bold"), *row))
    lines += _job_lines(nodes, width, is_whole=layout != "groups")
    for line in lines:
        line.rstrip()
        line.truncate(width, overflow="ellipsis" if encoding.startswith("utf") else "crop")
    return lines


def _row(*pieces: Piece) -> Text:
    line = styled(*pieces)
    line.plain = line.plain.replace("\n", " ").replace("\t", " ")
    return line


def _faults(gpu: GpuSample) -> list[str]:
    """A power cap is what a fully loaded GPU usually meets."""
    slowed = [f"throttled ({why})" for why in gpu["throttling"] or () if why != "power cap"]
    return [*filter(None, [gpu["error"]]), *(slowed or (["hot"] if _is_hot(gpu) else []))]


def _is_hot(gpu: GpuSample) -> bool:
    now, limit = gpu["temperature"], gpu["temperature_limit"]
    return bool(now and limit and now >= limit - _HOT_WITHIN_DEGREES)


def _is_idle(gpu: GpuSample) -> bool:
    if gpu["error"]:
        return False
    # A GPU that is split by MIG tells no load.
    return gpu["processes"] == [] if gpu["load"] is None else gpu["load"] < _IDLE_LOAD


def _title(nodes: Sequence[NodeView]) -> Text:
    gpus = [gpu for node in nodes for gpu in node.gpus]
    idle, wrong = sum(map(_is_idle, gpus)), sum(bool(_faults(gpu)) for gpu in gpus)
    busy = sum((gpu["load"] or 0) >= _IDLE_LOAD for gpu in gpus)
    pieces: list[Piece] = [(counted(len(nodes), "node"), "bold")]
    for absence, count in Counter(node.absence for node in nodes if node.absence).items():
        pieces += [", ", (f"{count} {absence}", "dim" if absence == "connecting" else _WRONG)]
    if unread := sum(bool(node.sample and node.sample["problems"]) for node in nodes if node.is_current):
        pieces += [", ", (f"{unread} with a problem", _WRONG)]
    pieces += ["   ", (counted(len(gpus), "GPU"), "bold")]
    for count, word, style in (
        (busy, "busy", "green"),
        (idle, "idle", _IDLE),
        (wrong, "with a fault", _WRONG),
    ):
        pieces += [", ", (f"{count} {word}", style)] if count else []
    return _row(*pieces)


def _alike(nodes: Sequence[NodeView]) -> list[list[NodeView]]:
    """What is wrong comes first, and then what is idle."""
    groups: dict[object, list[NodeView]] = {}
    for node in nodes:
        gpus = tuple((_is_idle(gpu), gpu["owner"]) for gpu in node.gpus)
        said = (node.absence, node.failure and node.failure.message, *_problems(node))
        groups.setdefault((said, gpus), []).append(node)
    return sorted(
        groups.values(),
        key=lambda group: (
            not (group[0].absence or _problems(group[0])),
            not any(map(_is_idle, group[0].gpus)),
        ),
    )


def _problems(node: NodeView) -> list[str]:
    of_gpus: dict[str, list[str]] = {}
    for gpu in node.gpus:
        if faults := ", ".join(_faults(gpu)):
            of_gpus.setdefault(faults, []).append(str(gpu["index"]))
    own = node.sample["problems"] if node.sample and node.is_current else []
    return [*own, *(f"GPU {','.join(indices)}: {faults}" for faults, indices in of_gpus.items())]


def _of_absent(group: list[NodeView]) -> Iterator[list[Piece]]:
    node = group[0]
    if node.absence == "connecting":
        yield [("connecting", "dim")]
    else:
        since = f" for {duration_text(min(each.silence for each in group))}" if node.sample else ""
        yield [(f"! {node.absence}{since}", _WRONG), f": {node.failure.message}" if node.failure else ""]


def _of_present(group: list[NodeView], layout: Layout, encoding: str) -> Iterator[list[Piece]]:
    problems = _problems(group[0])
    if not (group[0].gpus or problems):
        yield [("no GPU", "dim")]
    if layout == "gpus":
        yield from (_gpu_row(gpu, encoding) for gpu in group[0].gpus)
    else:
        columns = list(zip(*(node.gpus for node in group), strict=True))
        for first in range(0, len(columns), _GPUS_IN_A_ROW):
            yield _node_row(columns[first : first + _GPUS_IN_A_ROW], len(group))
    for problem in problems:
        yield [(f"! {problem}", _WRONG)]


def _figure(value: float | None, unit: float = 1, digits: int = 0) -> str:
    return "?" if value is None else f"{value / unit:.{digits}f}"


def _gpu_row(gpu: GpuSample, encoding: str) -> list[Piece]:
    filled = round((gpu["load"] or 0) / 100 * _BAR_WIDTH)
    bar = ("█" if encoding.startswith("utf") else "#") * filled
    load = (f"{bar:<{_BAR_WIDTH}}{_figure(gpu['load']):>4}%", "green")
    memory = f"{_figure(gpu['memory_used'], 2**30, 1)}/{_figure(gpu['memory_total'], 2**30)}"
    power = f"{_figure(gpu['power'])}/{_figure(gpu['power_limit'])}"
    reasons = gpu["throttling"]
    slowed = [why.removeprefix("power ") for why in reasons or () if why != "power cap"]
    throttling = "?" if reasons is None else next(iter(slowed or reasons), "")
    return [
        (f"{gpu['index']:>3} ", _WRONG if _faults(gpu) else ""),
        (f"idle {_figure(gpu['load']):>4}%", _IDLE) if _is_idle(gpu) else load,
        f" {memory:>12} ",
        (f"{_figure(gpu['temperature']):>4}C", _WRONG if _is_hot(gpu) else ""),
        f" {power:>10}  ",
        (f"{throttling:<9} ", _WRONG if slowed else "dim"),
        gpu["owner"] or "",
    ]


def _node_row(columns: Sequence[Sequence[GpuSample]], nodes: int) -> list[Piece]:
    """Each column has one GPU of each node, and shows the least load. The rest is the most of any GPU."""
    gpus = [gpu for column in columns for gpu in column]
    cells: list[Piece] = []
    for column in columns:
        loads = [gpu["load"] for gpu in column if gpu["load"] is not None]
        cell, style = _figure(min(loads, default=None)), _IDLE if _is_idle(column[0]) else "green"
        cells.append((f"{cell:>3}!", _WRONG) if _faults(column[0]) else (f"{cell:>3} ", style))
    memory, hottest = _most(gpu["memory_used"] for gpu in gpus), _most(gpu["temperature"] for gpu in gpus)
    watts = [gpu["power"] for gpu in gpus if gpu["power"] is not None]
    idle = sum(_is_idle(column[0]) for column in columns)
    owners = ", ".join(dict.fromkeys(gpu["owner"] for gpu in gpus if gpu["owner"]))
    return [
        *cells,
        " " * 4 * (_GPUS_IN_A_ROW - len(columns)),
        f" {_figure(memory, 2**30):>4} {_figure(hottest):>3}C",
        f" {_figure(sum(watts) / nodes if watts else None, 1000, 1):>5}  ",
        ("idle " if idle == len(columns) else f"{idle} idle " if idle else "", _IDLE),
        owners,
    ]


def _most(values: Iterable[int | None]) -> int | None:
    return max((value for value in values if value is not None), default=None)


def _job_lines(nodes: Sequence[NodeView], width: int, is_whole: bool) -> Iterator[Text]:
    """Of a long sweep, the next few trials and the last few."""
    found: dict[tuple[str, str], list[tuple[str, JobSample]]] = {}
    every = [job for node in nodes if node.sample for job in node.sample["jobs"]]
    latest = {it["name"]: it["replacements"] for it in sorted(every, key=lambda it: len(it["replacements"]))}
    for node in nodes:
        for told in node.sample["jobs"] if node.sample else ():
            job = _knowing(told, node.name, latest[told["name"]])
            is_old = not node.is_current and job["state"] not in ("finished", "failed")
            found.setdefault((job["name"], "stale" if is_old else shown_state(job)), []).append(
                (node.name, job)
            )
    if not found:
        return
    name_width = min(max(len("JOB"), *(len(name) for name, _ in found)), max(width - 66, 10))
    yield Text()
    yield _row(
        (f"{'JOB':<{name_width}} STATE    {'STEP':>13} {'LOSS':>7} {'SPEED':>9} {'LEFT':>10}  ON", "reverse")
    )

    def rank(key: tuple[str, str]) -> tuple[int, str, float, int]:
        job = found[key][0][1]
        return (*_JOB_ORDER, key[1]).index(key[1]), key[1], -(job["ended"] or 0), job["queue_position"]

    totals, shown = Counter(state for _, state in found), Counter[str]()
    for name, state in sorted(found, key=rank):
        shown[state] += 1
        if is_whole or state in ("stale", "waiting", "running") or shown[state] <= _OF_A_KIND_SHOWN:
            if len(name) > name_width:
                yield _row((name, "bold"))
            yield from _job_rows(
                f"{name if len(name) <= name_width else '':<{name_width}}", state, found[name, state]
            )
        elif shown[state] == totals[state]:
            yield _row((f"and {totals[state] - _OF_A_KIND_SHOWN} more {state}", "dim"))


def _knowing(job: JobSample, host: str, replacements: list[Replacement]) -> JobSample:
    """A node that was away may not know that it has been replaced."""
    missed = [each for each in replacements if each not in job["replacements"]]
    last = next((each for each in reversed(missed) if host in (each["old"], each["new"])), None)
    is_unaware = last and last["old"] == host and job["state"] in ACTIVE
    return job | {"state": "waiting", "cause": SPARE, "reason": UNAWARE} if is_unaware else job


def _job_rows(name: str, state: str, on: list[tuple[str, JobSample]]) -> Iterator[Text]:
    job = max((job for _, job in on), key=lambda job: (job["loss"] is not None, job["step"] or 0))
    step = (
        "" if job["step"] is None else f"{job['step']}" + (f"/{job['max_steps']}" if job["max_steps"] else "")
    )
    loss = "" if job["loss"] is None else f"{job['loss']:.4g}"
    seconds, left = (None, None) if state == "stale" else (job["seconds_per_step"], job["seconds_left"])
    speed = "" if not seconds else f"{seconds:.3g} s/it" if seconds >= 1 else f"{1 / seconds:.3g} it/s"
    is_wrong = state in ("stale", "failed", "waiting")
    yield _row(
        (name, "bold"),
        (f" {state:<8}", _WRONG if is_wrong else STATE_STYLES.get(state, "dim")),
        f" {step:>13} {loss:>7} {speed:>9} {duration_text(left) if left else '':>10}  ",
        host_ranges([host for host, _ in on]),
    )
    if is_wrong and state != "stale" and job["reason"]:
        yield _row((f"  ! {job['reason']}", "red"))
    if state == "spare" and job["reason"]:
        yield _row((f"  ! not ready: {job['reason']}", "yellow"))
    if state in ("running", "waiting"):
        yield from _spare_rows(job)


def _spare_rows(job: JobSample) -> Iterator[Text]:
    for last in job["replacements"][-1:]:
        yield _row((f"  {in_words(last)}", "dim"))
    if spares := job["spares"]:
        bad = [f"; {each['host']}: {each['problem']}" for each in spares if each["problem"]]
        yield _row((f"  {spares_left(spares)}{''.join(bad)}", "yellow" if bad else "dim"))
