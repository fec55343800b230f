"""The commands and everything that they print."""
