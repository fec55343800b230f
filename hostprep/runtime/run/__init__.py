"""Runs and their stages: what defines one, whose checkpoints are whose, and when a launch may go on."""
