"""The one place where a node is changed: under a lock, journalled first, and guarded against lockout."""
