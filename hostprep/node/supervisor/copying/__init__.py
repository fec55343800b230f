"""The supervisor's part in `checkpoints.copy_to`: it judges the place, and copies the results."""
