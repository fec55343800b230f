"""Whether a newer kernel waits for a reboot, and whether the GPUs would survive it."""

from collections.abc import Iterator

from hostprep.node.probe.archive import installed
from hostprep.node.probe.hardware import driver_signs
from hostprep.node.probe.kernels import kernels
from hostprep.topics.driver.cards import on_bus
from hostprep.topics.driver.present import Packaged, is_working
from hostprep.topics.host import Host, Part
from hostprep.topics.resources import Item, Note, NoteKind


def _next_boot(host: Host) -> Iterator[Item]:
    found = host.snapshot[kernels]
    has_driver = Packaged.among(host.snapshot[installed]) or host.snapshot[driver_signs]["runfile"]
    is_proven = found["newest"] in (None, found["running"] if is_working(host) else None)
    if has_driver and on_bus(host, "nvidia") and not (is_proven or found["newest_has_nvidia"]):
        # Until a reboot is at hand it is a warning: the boot loader may be set to an older kernel.
        kind: NoteKind = "error" if host.intent.reboot or not is_working(host) else "warning"
        reason = f"kernel {found['newest']}, the newest that is installed, has no NVIDIA module"
        yield Note(kind, "next boot", reason, "See `dkms status`, or run `hostprep apply --upgrade`.")
    elif found["newest_is_unbooted"]:
        yield Note("reboot", "kernel", f"{found['newest']} is installed, and {found['running']} still runs")


# Whatever the configuration says, since it changes nothing and keeps --reboot from doing harm.
PART = Part("driver.boot", lambda _: True, lambda _: (), _next_boot)
