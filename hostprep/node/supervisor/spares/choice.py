"""Which spares take which ranks."""

import itertools
from collections.abc import Collection, Mapping, Sequence

from hostprep.node.supervisor.spares.host_state import HostState


def dispensable(members: Sequence[str], states: Mapping[str, HostState]) -> set[str]:
    """Members that have had their time: gone, unfit, or at either end of a link that stays broken."""
    present = [host for host in members if host in states]
    gone = {host for each in present for host in states[each].overdue}
    broken = {
        end for host in states for other in states[host].overdue if other in states for end in (host, other)
    }
    unfit = {host for host in present if states[host].urgency}
    needed = members[:1] if any(states[host].run.get("needs_first") for host in present) else []
    stopped = {host for state in states.values() for host in state.stopped if host not in states}
    return (gone | broken | unfit).intersection(members).difference(needed, stopped)


def successors(
    members: Sequence[str], spares: Sequence[str], states: Mapping[str, HostState], may_go: Collection[str]
) -> dict[str, str]:
    """By the member that each replaces. None at all, unless the job could then launch.

    `states` are of the hosts in reach, and `spares` are the ready ones among those, the best first.
    """
    staying = [host for host in members if host in states and not states[host].urgency]
    if not set(members) - set(staying) <= set(may_go):
        return {}

    def all_linked(hosts: list[str]) -> list[str] | None:
        if len(hosts) < len(members):
            return None
        for first, second in itertools.combinations(hosts, 2):
            if second not in states[first].hears or first not in states[second].hears:
                choices = (host for host in (second, first) if host in spares or host in may_go)
                tries = (all_linked([each for each in hosts if each != host]) for host in choices)
                return next(filter(None, tries), None)
        return hosts

    chosen = all_linked([*staying, *spares])
    if chosen is None:
        return {}
    leaving = [host for host in members if host not in chosen]
    return dict(zip(leaving, (host for host in chosen if host in spares), strict=False))
