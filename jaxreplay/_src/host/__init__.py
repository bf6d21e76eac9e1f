"""The shell around the pure functions, for loops that run in Python."""
