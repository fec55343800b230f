"""A job on the controller: its file, launch, placement, control and fetch."""
