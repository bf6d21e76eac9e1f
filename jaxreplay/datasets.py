"""Importers for offline datasets. Each gives an ordinary `State`, with every episode closed.

A row is one entry of a dataset's arrays. Most rows become one transition each.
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
