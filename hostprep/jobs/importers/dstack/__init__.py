"""From a dstack task to a job file, and the variables that dstack would have set."""
