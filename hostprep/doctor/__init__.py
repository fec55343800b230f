"""Examining hosts, or files that tell of them."""
