"""Memory layout: rings of pytrees. Nothing here knows about episodes."""
