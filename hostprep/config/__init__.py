"""hostprep.yaml, reading YAML and JSON, and what is said when a file is wrong."""
