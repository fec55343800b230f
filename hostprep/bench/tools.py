"""What `bench --install` adds to a host."""

from collections.abc import Iterator

from hostprep.protocol.changes import key
from hostprep.provision.environments import ENVIRONMENT_READS, environment_for
from hostprep.provision.host import Host, Part
from hostprep.provision.resources import Item, package


def bench_part(needs_torch: bool) -> Part:
    def wants(host: Host) -> Iterator[Item]:
        yield package("fio", "bench measures disks with it")
        if needs_torch:
            yield from environment_for(host, ["torch", "numpy"], {}, "bench's own torch")[1]

    return Part(
        "bench",
        lambda _: True,
        lambda _: [key("package", "fio"), *ENVIRONMENT_READS],
        wants,
        is_workload=True,
    )
