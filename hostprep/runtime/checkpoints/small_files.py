"""Before a seal, nodes that share no folder give each other the small files that only they have.

Under DDP each node saves the weights and the optimizer itself. With the others' random states and the like,
its part is the whole checkpoint.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from hostprep.protocol.manifest import is_note
from hostprep.runtime.checkpoints.transfer import Links, Offsets, Transfer

# Both bound what each save sends through the one store of all ranks.
_MOST_NEIGHBOURS = 7
_MOST_BYTES = 16 * 2**20  # from one node to another


@dataclass(frozen=True)
class Part:
    """One node's, as it was saved."""

    ranks: list[int]
    sizes: dict[str, int]


@dataclass(frozen=True)
class Completed:
    sizes: dict[str, int]
    ranks: list[int]  # whose files are now all here
    elsewhere: list[str]  # files that were too large to bring


def exchange(parts: list[Part], own: int, checkpoint: Path, links: Links) -> Completed:
    """The first rank of each node calls it, with the index of its part."""
    transfer = Transfer(links, checkpoint, checkpoint)
    for distance in range(1, min(len(parts) - 1, _MOST_NEIGHBOURS) + 1):
        after, before = (own + distance) % len(parts), (own - distance) % len(parts)
        transfer.outgoing[parts[after].ranks[0]] = _brought(parts, after)[own]
        transfer.incoming[parts[before].ranks[0]] = _brought(parts, own)[before]
    transfer.run()

    sizes = dict(parts[own].sizes)
    for sender, names in _brought(parts, own).items():
        for name in names:
            size = (checkpoint / name).stat().st_size
            if size == parts[sender].sizes[name] or (size and is_note(name, size)):
                sizes[name] = size
            else:
                (checkpoint / name).unlink()
    lacking = {
        index: [name for name, size in part.sizes.items() if name not in sizes and not is_note(name, size)]
        for index, part in enumerate(parts)
    }
    ranks = sorted(rank for index, part in enumerate(parts) if not lacking[index] for rank in part.ranks)
    return Completed(sizes, ranks, sorted({name for at in _brought(parts, own) for name in lacking[at]}))


def _brought(parts: list[Part], receiver: int) -> dict[int, Offsets]:
    """What a node gets from each of those before it, the smallest files first."""
    known, brought = set(parts[receiver].sizes), {}
    for distance in range(1, min(len(parts) - 1, _MOST_NEIGHBOURS) + 1):
        sender = (receiver - distance) % len(parts)
        sizes, room, names = parts[sender].sizes, _MOST_BYTES, []
        for name in sorted(sizes.keys() - known, key=lambda name: (sizes[name], name)):
            if (room := room - sizes[name]) >= 0:
                names.append(name)
        known.update(names)
        brought[sender] = dict.fromkeys(names, 0)
    return brought
