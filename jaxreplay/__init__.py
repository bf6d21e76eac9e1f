"""A replay buffer for JAX that knows where episodes end."""

from jaxreplay import datasets, goals
from jaxreplay._src.base.pytrees import settings, static
from jaxreplay._src.contents.resize import resize
from jaxreplay._src.draws.starts import Starts
from jaxreplay._src.episodes.index import Index, locate
from jaxreplay._src.episodes.reader import Reader
from jaxreplay._src.episodes.state import State, size
from jaxreplay._src.files.checkpoints import from_checkpoint
from jaxreplay._src.files.loading import load
from jaxreplay._src.files.saving import save
from jaxreplay._src.functions.copies import newest_episode, with_relabeled_copies
from jaxreplay._src.functions.create import init, init_items
from jaxreplay._src.functions.extras import update_extras
from jaxreplay._src.functions.relabel import relabel
from jaxreplay._src.functions.returns import returns_to_go
from jaxreplay._src.functions.sample import can_sample, get, sample
from jaxreplay._src.functions.sample_goals import Goals, sample_goals
from jaxreplay._src.functions.update import Priority, update_priorities
from jaxreplay._src.functions.write import add, end_episode, extend
from jaxreplay._src.goals.hindsight import Hindsight
from jaxreplay._src.host.buffer import Buffer
from jaxreplay._src.inputs.step import Step
from jaxreplay._src.inspect.browsing import episode_table, read_episode
from jaxreplay._src.inspect.diagnosis import DiagnosisWarning, Finding, diagnose
from jaxreplay._src.views.base import Batch, CustomBatch, View
from jaxreplay._src.views.items import ItemBatch, Items
from jaxreplay._src.views.sequences import EpisodeBatch, Episodes, SequenceBatch, Sequences
from jaxreplay._src.views.transitions import TransitionBatch, Transitions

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
