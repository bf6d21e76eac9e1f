"""Saving and loading. A file holds what a buffer contains, and not how that lies in memory."""
