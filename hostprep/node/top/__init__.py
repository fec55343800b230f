"""What `hostprep top` shows of a node."""
