"""Importers for offline datasets. Each gives an ordinary `State`, with every episode closed.

All of them take:
    extras: Further keys to keep, such as `"infos/qpos"`. They become a dict in `Step.extras`.
    spare_capacity: How many online transitions fit before an imported one is evicted.
    **options: For `init`. With `num_envs`, whole episodes are shared out among the envs.
"""

from jaxreplay.datasets.d4rl import from_d4rl
from jaxreplay.datasets.episodes import from_d3rlpy, from_episodes, from_minari
from jaxreplay.datasets.ogbench import from_ogbench
from jaxreplay.datasets.rows import SkippedRowsWarning

__all__ = [
    "SkippedRowsWarning",
    "from_d3rlpy",
    "from_d4rl",
    "from_episodes",
    "from_minari",
    "from_ogbench",
]
