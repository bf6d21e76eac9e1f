"""Saving, loading and restoring."""
