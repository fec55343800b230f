"""From what is wrong with each card to one verdict on them all."""

from collections.abc import Callable
from typing import Any

from hostprep.errors import UnsupportedError
from hostprep.node.checks.findings import Problem, Verdict, worst_of
from hostprep.node.probe.gpu_health import Card
from hostprep.protocol.snapshot import NotReadError
from hostprep.wording import counted

RESET = "sudo reboot, or stop its work and run `sudo nvidia-smi --gpu-reset`"
PROVIDER = "Ask your provider or vendor to replace it; `hostprep doctor --html FILE` writes the evidence."
REBOOT_OR_REPLACE = f"Reboot. If more come: {PROVIDER}"


def label(card: Card) -> str:
    return f"GPU {card['index']}" + (f" ({card['address']})" if card["address"] else "")


def having(cards: list[Card], subject: str) -> list[Card]:
    return [card for card in cards if card["values"].get(subject) is not None]


def of_its_like(card: Card, cards: list[Card], subject: str) -> list[Any]:
    """What the cards of its model report, itself among them."""
    return [other["values"][subject] for other in having(cards, subject) if other["name"] == card["name"]]


def judge(
    cards: list[Card], subject: str, problem_of: Callable[[Card, Any], Problem | None], well: str
) -> Verdict:
    """A card that could not be read keeps the others from passing."""
    read = having(cards, subject)
    unread = [f"{label(card)}: {card['errors'][subject]}" for card in cards if subject in card["errors"]]
    unseen = [card for card in cards if subject not in card["values"] and subject not in card["errors"]]
    if len(unseen) == len(cards):
        raise NotReadError(f"the GPUs' {subject} was not read")
    unread += [f"{label(card)}: it was not read" for card in unseen]
    found = [(card, problem_of(card, card["values"][subject])) for card in read]
    problems = [each._replace(evidence=f"{label(card)}: {each.evidence}") for card, each in found if each]
    if problems:
        return worst_of(problems, "GPU", unread)
    if unread:
        return Verdict("unknown", f"{counted(len(unread), 'GPU')} could not be asked", unread)
    if not read:
        raise UnsupportedError("these GPUs do not report it")
    return Verdict("pass", f"{counted(len(read), 'GPU')}: {well}")
