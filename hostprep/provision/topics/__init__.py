"""The desired state of a host, as pure functions of its configuration and snapshot."""
