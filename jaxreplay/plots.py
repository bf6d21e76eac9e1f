"""Pictures of a buffer. Each function draws on new axes or the given ones, and returns them."""

from jaxreplay._src.inspect.plots import episodes, frames, goals, priorities, ring

__all__ = ["episodes", "frames", "goals", "priorities", "ring"]
