"""The public pure functions. Each checks its arguments, then runs compiled on every shard."""
