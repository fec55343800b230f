"""The kernel's log: from the journal, which also has earlier boots, or else from the kernel's own buffer."""

import os
import re
from contextlib import suppress

from hostprep.errors import NeedsRootError, UnreadableError
from hostprep.node.system import kernel_log
from hostprep.node.system.kernel_log import Event
from hostprep.node.system.machine import Machine
from hostprep.protocol.snapshot import ProbeRequest, section

_EARLIER_DAYS = 7
_JOURNAL = ("journalctl", "--quiet", "--no-hostname", "--output=short-iso")
_SOURCES = ("_TRANSPORT=kernel", "+", "SYSLOG_IDENTIFIER=systemd-networkd")


@section
def kernel_events(machine: Machine, request: ProbeRequest) -> list[Event]:
    tally = kernel_log.EventTally()
    if machine.has_systemd and machine.run(*_JOURNAL, "--dmesg", "--lines=1").stdout:
        # Each boot's "Linux version" line parts the earlier ones.
        words = "--grep=" + "|".join(map(re.escape, kernel_log.WORDS))
        booted = re.search(r"^btime (\d+)", machine.text("/proc/stat") or "", re.MULTILINE)
        earlier = (f"--since=-{_EARLIER_DAYS}d", f"--until=@{booted[1] if booted else 0}")
        tally.feed(machine.run(*_JOURNAL, words, *earlier, *_SOURCES).stdout)
        tally.reboot()
        now = machine.run(*_JOURNAL, words, "--boot", *_SOURCES)
        if not now.stderr:  # it also exits with 1 when nothing matches
            tally.feed(now.stdout)
            return tally.events
    with suppress(OSError), open(machine.path("/dev/kmsg"), "rb", buffering=0) as log:
        os.set_blocking(log.fileno(), False)
        if lines := kernel_log.read_kmsg(log.fileno()):
            tally.feed("\n".join(lines))
            return tally.events
    if os.geteuid() != 0:
        raise NeedsRootError("this user may not read the kernel's log")
    remedy = "In a container, ask for the host's `dmesg`, and read it with `hostprep doctor --from FILE`."
    raise UnreadableError("the kernel's log is not visible here", remedy)
