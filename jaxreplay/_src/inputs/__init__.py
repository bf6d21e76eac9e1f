"""What users hand to a buffer, and the checks that it must pass."""
