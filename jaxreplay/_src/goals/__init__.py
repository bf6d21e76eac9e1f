"""The third choice in a read: under which goal a row is read."""
