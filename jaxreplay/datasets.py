"""Importers for offline datasets. Each gives an ordinary `State`, with every episode closed.

All of them take:
    spare_capacity: How many online transitions fit before an imported one is evicted.
    num_envs, priority, mean_episode_length, sharding, device: As for `init`. Whole episodes are
        shared out among the envs.
"""

from jaxreplay._src.datasets.d3rlpy import from_d3rlpy
from jaxreplay._src.datasets.d4rl import from_d4rl
from jaxreplay._src.datasets.episodes import from_episodes
from jaxreplay._src.datasets.minari import from_minari
from jaxreplay._src.datasets.ogbench import from_ogbench
from jaxreplay._src.datasets.rows import SkippedRowsWarning

__all__ = [
    "SkippedRowsWarning",
    "from_d3rlpy",
    "from_d4rl",
    "from_episodes",
    "from_minari",
    "from_ogbench",
]
