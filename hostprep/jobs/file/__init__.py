"""A job file, and the files that it names."""
