"""Saves whose files are written while training goes on."""
