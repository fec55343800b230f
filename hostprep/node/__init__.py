"""What runs on a node, with nothing but Python 3.10: the probe, the writer and the supervisor."""
