"""What an exported job runs on a Ray cluster. Ray Train places and restarts; each worker watches one rank."""
