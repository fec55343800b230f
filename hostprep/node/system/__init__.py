"""The node's operating system: its files, programs, packages and mounts."""
