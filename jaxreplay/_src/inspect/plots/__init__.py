"""Pictures of a buffer, one per file. They read it only through `get` and its like."""

from jaxreplay._src.inspect.plots.chances import priorities
from jaxreplay._src.inspect.plots.images import frames
from jaxreplay._src.inspect.plots.relabeling import goals
from jaxreplay._src.inspect.plots.returns import episodes
from jaxreplay._src.inspect.plots.slots import ring

__all__ = ["episodes", "frames", "goals", "priorities", "ring"]
