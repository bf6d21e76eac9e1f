"""Whole states: planning one, and moving what it holds out, in, or to another size."""
