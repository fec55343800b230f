"""The supervisor: runs one job on one node, restarts it, stops it cleanly and keeps its state."""

from hostprep.node.supervisor.lifecycle import supervise

__all__ = ["supervise"]
