"""The files that users write, and what is said when they are wrong."""
