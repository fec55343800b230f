"""Finding the slow node or link from a few rounds of pairs, in place of all pairs."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from hostprep.bench.verdicts import NETWORK, Baseline, Judge, gpus_of
from hostprep.node.checks.findings import Verdict

Pair = tuple[str, str]


def rounds_for(names: list[str]) -> list[list[Pair]]:
    """Each meets its two neighbours in the inventory, which are often its rack's, and one from far off."""
    count = len(names)
    ring = [(names[index], names[(index + 1) % count]) for index in range(count)]
    across = list(zip(names, names[count // 2 : count // 2 * 2], strict=False))
    left_over = [(names[-1], names[count // 2 - 1])] if count % 2 else []
    return in_rounds([*ring[:-1:2], *ring[1::2], *ring[-1:], *across, *left_over] if count > 1 else [])


def in_rounds(pairs: Iterable[Pair]) -> list[list[Pair]]:
    """Each pair once, and no node twice in a round."""
    rounds: list[tuple[list[Pair], set[str]]] = []
    for pair in {frozenset(pair): pair for pair in pairs}.values():
        if not (free := next((each for each in rounds if each[1].isdisjoint(pair)), None)):
            rounds.append(free := ([], set()))
        free[0].append(pair)
        free[1].update(pair)
    return [listed for listed, _ in rounds]


class Links:
    """What the pairs have shown. A pair that failed has the speed 0."""

    def __init__(self, judges: Mapping[str, Judge]) -> None:
        self._judges = judges
        self._speeds = {name: judge.results["values"].get(NETWORK, {}) for name, judge in judges.items()}
        self._slow = {
            name: [peer for peer in speeds if self._is_slow(name, peer)]
            for name, speeds in self._speeds.items()
        }

    def second_opinions(self) -> list[Pair]:
        """Each slow pair again; and for a node that had no fast partner, a new one that has had one."""
        pairs = [(name, peer) for name in self._speeds for peer in self._in_doubt(name)]
        sound = [name for name, speeds in self._speeds.items() if speeds and not self._is_suspect(name)]
        for index, name in enumerate(filter(self._is_suspect, self._speeds)):
            unmet = [at for at in sound if at not in self._speeds[name] and self._are_alike(at, name)]
            if unmet:
                pairs.append((name, unmet[index % len(unmet)]))
        return pairs

    def verdict(self, name: str) -> Verdict:
        judge, speeds, slow = self._judges[name], self._speeds[name], self._slow[name]
        if self._is_suspect(name):
            best = max(speeds, key=speeds.__getitem__)
            found = self._among(name, [best])
            how = "it is slow with every partner" if speeds[best] else "it reaches none of its partners"
            if len(speeds) == 1:
                how = f"it or {best} is at fault; a third node would tell which"
            return replace(found, summary=how, evidence=self._among(name, slow).evidence)
        # A suspect's partners are not to blame, and its figures are not theirs.
        if links := [peer for peer in slow if not self._is_suspect(peer)]:
            summary = f"its link to {', '.join(links)} is slow or down, and others are not"
            return replace(self._among(name, links), summary=summary)
        fast = {peer: speed for peer, speed in speeds.items() if peer not in slow}
        return judge.verdict(NETWORK, {max(fast, key=fast.__getitem__): max(fast.values())} if fast else {})

    def _among(self, name: str, peers: list[str]) -> Verdict:
        judge, speeds = self._judges[name], self._speeds[name]
        found = judge.verdict(NETWORK, {peer: speeds[peer] for peer in peers if speeds[peer]})
        if failed := [peer for peer in peers if not speeds[peer]]:
            errors = [f"{peer}: {judge.failed_pairs.get(peer, 'it failed')}" for peer in failed]
            remedy = "See doctor's fleet.peers, fleet.mtu and rdma checks."
            return Verdict("fail", "", errors + found.evidence, remedy)
        return found

    def _in_doubt(self, name: str) -> list[str]:
        """Its slow partners, and its best if even that falls short of the reference or an earlier run."""
        speeds = {peer: speed for peer, speed in self._speeds[name].items() if speed}
        if not speeds:
            return []
        best = max(speeds, key=speeds.__getitem__)
        is_short = self._among(name, [best]).status != "pass"
        return [peer for peer in speeds if peer in self._slow[name] or (is_short and peer == best)]

    def _is_slow(self, name: str, peer: str) -> bool:
        judge, speed = self._judges[name], self._speeds[name][peer]
        median = judge.medians.get((NETWORK, ""))
        return not speed or bool(median and judge.status(NETWORK, speed, Baseline("", median)) != "pass")

    def _is_suspect(self, name: str) -> bool:
        return bool(self._slow[name]) and len(self._slow[name]) == len(self._speeds[name])

    def _are_alike(self, name: str, other: str) -> bool:
        return gpus_of(self._judges[name].results) == gpus_of(self._judges[other].results)
