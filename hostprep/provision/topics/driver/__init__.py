"""The GPU stack, chosen from what is on the PCI bus."""

from hostprep.provision.topics.driver import next_boot, settings, stack, toolkit

PARTS = [*stack.PARTS, settings.PART, toolkit.PART, next_boot.PART]
