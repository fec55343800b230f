"""The GPU stack, chosen from what is on the PCI bus."""

from hostprep.topics.driver import settings, stack, toolkit

PARTS = [*stack.PARTS, settings.PART, toolkit.PART]
