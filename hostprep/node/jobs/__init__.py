"""The jobs that are installed on this node, seen from outside their supervisors."""
