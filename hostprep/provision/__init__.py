"""From a configuration to prepared hosts: topics, the planner, convergence and history."""
