"""The read-only look at a node: a module for each subject, and `collect` to gather them."""
