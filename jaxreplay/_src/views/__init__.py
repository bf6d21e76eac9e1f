"""The second choice in a read: what is read around each drawn transition."""
