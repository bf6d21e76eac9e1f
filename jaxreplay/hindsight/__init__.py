"""Hindsight replay: reading an episode as if it had been recorded under another goal."""
