"""From a job file to what runs: its folder, environment and launch command."""
