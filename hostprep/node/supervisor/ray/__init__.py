"""What an exported job runs on a Ray cluster. Ray Train places the workers, and each supervises one rank."""
