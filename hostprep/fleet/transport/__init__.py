"""How requests and plans reach hosts."""
