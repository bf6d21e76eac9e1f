"""Large observation leaves on the host. The state holds a number in place of each such frame."""
