"""A job under its systemd unit on one of its nodes: its code, environment and files, as resources."""
