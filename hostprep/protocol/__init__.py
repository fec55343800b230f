"""What crosses a process or a machine. It needs only the standard library."""
