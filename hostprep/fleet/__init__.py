"""The inventory's hosts, and how they are reached."""
