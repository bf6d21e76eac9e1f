"""Internals. Every public name is imported from `jaxreplay` or one of its modules."""
