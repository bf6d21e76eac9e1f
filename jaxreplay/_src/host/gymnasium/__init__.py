"""Turns the calls of a Gymnasium env into the steps of a buffer."""
