"""Steps from gymnax, dm_env, jumanji and brax. Each adapter is jittable and imports none of them.

The `from_` functions keep any leading axes, so their steps suit `init`, `add` and `extend` alike.
"""

from jaxreplay._src.adapters.brax import add_brax, extend_brax
from jaxreplay._src.adapters.gymnax import from_gymnax
from jaxreplay._src.adapters.timesteps import from_dm_env, from_jumanji

__all__ = ["add_brax", "extend_brax", "from_dm_env", "from_gymnax", "from_jumanji"]
