"""A replay buffer for JAX that knows where episodes end."""

from jaxreplay import goals
from jaxreplay.episodes.index import Index, locate
from jaxreplay.episodes.reader import Reader
from jaxreplay.episodes.resize import resize
from jaxreplay.episodes.state import State, init, size
from jaxreplay.episodes.writing import add, end_episode, extend
from jaxreplay.goal_sampling import Goals, sample_goals
from jaxreplay.hindsight.copies import newest_episode, with_relabeled_copies
from jaxreplay.hindsight.relabel import relabel
from jaxreplay.hindsight.task import Hindsight
from jaxreplay.pytrees import settings, static
from jaxreplay.returns import returns_to_go
from jaxreplay.sampling import can_sample, get, sample
from jaxreplay.step import Step
from jaxreplay.views.base import Batch, CustomBatch, View
from jaxreplay.views.transitions import TransitionBatch, Transitions

__all__ = [
    "Batch",
    "CustomBatch",
    "Goals",
    "Hindsight",
    "Index",
    "Reader",
    "State",
    "Step",
    "TransitionBatch",
    "Transitions",
    "View",
    "add",
    "can_sample",
    "end_episode",
    "extend",
    "get",
    "goals",
    "init",
    "locate",
    "newest_episode",
    "relabel",
    "resize",
    "returns_to_go",
    "sample",
    "sample_goals",
    "settings",
    "size",
    "static",
    "with_relabeled_copies",
]
