"""Runnable examples: `python -m jaxreplay.examples.bit_flip`."""
