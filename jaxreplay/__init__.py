"""A replay buffer for JAX that knows where episodes end."""

from jaxreplay import datasets, goals
from jaxreplay._src.files.checkpoints import from_checkpoint
from jaxreplay._src.host.buffer import Buffer
from jaxreplay._src.inspect.diagnosis import DiagnosisWarning, Finding, diagnose
from jaxreplay.browsing import episode_table, read_episode
from jaxreplay.creation import init, init_items
from jaxreplay.episodes.extras import update_extras
from jaxreplay.episodes.index import Index, locate
from jaxreplay.episodes.reader import Reader
from jaxreplay.episodes.resize import resize
from jaxreplay.episodes.starts import Starts
from jaxreplay.episodes.state import State, size
from jaxreplay.episodes.writing import add, end_episode, extend
from jaxreplay.files.loading import load
from jaxreplay.files.saving import save
from jaxreplay.goal_sampling import Goals, sample_goals
from jaxreplay.hindsight.copies import newest_episode, with_relabeled_copies
from jaxreplay.hindsight.relabel import relabel
from jaxreplay.hindsight.task import Hindsight
from jaxreplay.priorities import Priority, update_priorities
from jaxreplay.pytrees import settings, static
from jaxreplay.returns import returns_to_go
from jaxreplay.sampling import can_sample, get, sample
from jaxreplay.step import Step
from jaxreplay.views.base import Batch, CustomBatch, View
from jaxreplay.views.items import ItemBatch, Items
from jaxreplay.views.sequences import EpisodeBatch, Episodes, SequenceBatch, Sequences
from jaxreplay.views.transitions import TransitionBatch, Transitions

__all__ = [
    "Batch",
    "Buffer",
    "CustomBatch",
    "DiagnosisWarning",
    "EpisodeBatch",
    "Episodes",
    "Finding",
    "Goals",
    "Hindsight",
    "Index",
    "ItemBatch",
    "Items",
    "Priority",
    "Reader",
    "SequenceBatch",
    "Sequences",
    "Starts",
    "State",
    "Step",
    "TransitionBatch",
    "Transitions",
    "View",
    "add",
    "can_sample",
    "datasets",
    "diagnose",
    "end_episode",
    "episode_table",
    "extend",
    "from_checkpoint",
    "get",
    "goals",
    "init",
    "init_items",
    "load",
    "locate",
    "newest_episode",
    "read_episode",
    "relabel",
    "resize",
    "returns_to_go",
    "sample",
    "sample_goals",
    "save",
    "settings",
    "size",
    "static",
    "update_extras",
    "update_priorities",
    "with_relabeled_copies",
]
