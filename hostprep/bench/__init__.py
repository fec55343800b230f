"""Rounds of measurements across hosts, and their verdicts."""
