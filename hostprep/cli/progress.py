"""What each host is doing: a live table on a terminal, a line for each step elsewhere."""

import time

from rich.live import Live
from rich.spinner import Spinner
from rich.table import Table

from hostprep.cli.terminal import err, say, styled


class HostProgress:
    def __init__(self) -> None:
        self._doing: dict[str, tuple[str, float]] = {}
        self._spinner = Spinner("dots")
        self._live: Live | None = None

    def working(self, host: str, activity: str) -> None:
        self._doing = self._doing | {host: (activity, time.monotonic())}
        if not err.is_terminal:
            # A look takes a second or two, and a line for each would bury the report.
            if activity != "Looking":
                say(f"{host}: {activity}", to=err)
        elif self._live is None:
            self._live = Live(console=err, get_renderable=self._table, transient=True, refresh_per_second=8)
            self._live.start()

    def idle(self) -> None:
        if self._live:
            self._live.stop()
        self._live, self._doing = None, {}

    def _table(self) -> Table:
        table = Table.grid(padding=(0, 2))
        for host, (activity, since) in self._doing.items():
            elapsed = f"{time.monotonic() - since:.0f} s"
            table.add_row(self._spinner, styled((host, "bold")), styled(activity), styled((elapsed, "dim")))
        return table
