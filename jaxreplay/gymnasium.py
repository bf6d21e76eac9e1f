"""Records a Gymnasium env into a buffer."""

from jaxreplay._src.base.optional import require

require("gymnasium", extra="gymnasium")

from jaxreplay._src.host.gymnasium.recorder import Recorder  # noqa: E402

__all__ = ["Recorder"]
