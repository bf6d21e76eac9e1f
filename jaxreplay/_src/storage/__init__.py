"""Memory layout: rings of pytrees, split over devices. Nothing here knows of episodes."""
