"""Processes that wait with their imports done, for a restart to hand them the script."""
