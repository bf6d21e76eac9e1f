"""The store: each env's stream of steps, cut into episodes."""
