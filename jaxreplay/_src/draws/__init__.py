"""The first choice in a read: which transitions a batch starts at."""
