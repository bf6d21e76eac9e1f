"""Prioritized draws: a mass for each transition, kept in step with the store."""
