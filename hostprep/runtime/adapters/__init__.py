"""What the runtime knows of each training library, and every patch of one. `startup` lists the hooks."""
