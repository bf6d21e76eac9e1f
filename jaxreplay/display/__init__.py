"""How states and batches show themselves: what they hold, and never the arrays."""
