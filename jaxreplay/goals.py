"""Goal strategies, and a ready reward and termination for goals that are points in space."""

from jaxreplay._src.goals.base import Goal, Strategy
from jaxreplay._src.goals.distance import DistanceReward, WithinDistance
from jaxreplay._src.goals.strategies import (
    Current,
    Episode,
    Final,
    Future,
    Geometric,
    Mix,
    Offset,
    Random,
)

__all__ = [
    "Current",
    "DistanceReward",
    "Episode",
    "Final",
    "Future",
    "Geometric",
    "Goal",
    "Mix",
    "Offset",
    "Random",
    "Strategy",
    "WithinDistance",
]
