"""How a spare takes the rank of a node that is lost, with no controller and no consensus protocol."""
