"""A replay buffer for JAX that knows where episodes end."""

from jaxreplay import goals
from jaxreplay.episodes.index import Index, locate
from jaxreplay.episodes.state import State, init, size
from jaxreplay.episodes.writing import add, end_episode, extend
from jaxreplay.hindsight.relabel import relabel
from jaxreplay.hindsight.task import Hindsight
from jaxreplay.sampling import can_sample, get, sample
from jaxreplay.step import Step
from jaxreplay.views.transitions import TransitionBatch, Transitions

__all__ = [
    "Hindsight",
    "Index",
    "State",
    "Step",
    "TransitionBatch",
    "Transitions",
    "add",
    "can_sample",
    "end_episode",
    "extend",
    "get",
    "goals",
    "init",
    "locate",
    "relabel",
    "sample",
    "size",
]
