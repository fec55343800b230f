"""Sealing, verifying, resuming, pruning and copying checkpoints."""
