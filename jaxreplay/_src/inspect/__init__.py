"""Looking at a buffer from the host."""
