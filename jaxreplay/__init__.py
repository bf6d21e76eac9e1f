"""A replay buffer for JAX that knows where episodes end."""

from jaxreplay import datasets, goals
from jaxreplay._src.base.pytrees import settings, static
from jaxreplay._src.draws.starts import Starts
from jaxreplay._src.episodes.index import Index
from jaxreplay._src.episodes.reader import Reader
from jaxreplay._src.episodes.state import State
from jaxreplay._src.files.checkpoints import from_checkpoint
from jaxreplay._src.files.loading import load
from jaxreplay._src.files.saving import save
from jaxreplay._src.functions.copies import newest_episode, with_relabeled_copies
from jaxreplay._src.functions.create import init, init_items, resize
from jaxreplay._src.functions.read import get, locate, size
from jaxreplay._src.functions.relabel import relabel
from jaxreplay._src.functions.returns import returns_to_go
from jaxreplay._src.functions.sample import can_sample, sample
from jaxreplay._src.functions.sample_goals import Goals, sample_goals
from jaxreplay._src.functions.since import NewSteps, since
from jaxreplay._src.functions.update import update_extras, update_priorities, update_rewards
from jaxreplay._src.functions.write import add, end_episode, extend
from jaxreplay._src.goals.hindsight import Hindsight
from jaxreplay._src.host.buffer import Buffer
from jaxreplay._src.host.offload.compressed import Compressed
from jaxreplay._src.host.offload.on_disk import OnDisk
from jaxreplay._src.inputs.step import Step
from jaxreplay._src.inspect.browsing import episode_table, read_episode
from jaxreplay._src.inspect.diagnosis import DiagnosisWarning, Finding, diagnose
from jaxreplay._src.priorities.settings import Priority
from jaxreplay._src.views.base import Batch, CustomBatch, View
from jaxreplay._src.views.items import ItemBatch, Items
from jaxreplay._src.views.sequences import (
    EpisodeBatch,
    Episodes,
    SequenceBatch,
    Sequences,
    Timesteps,
)
from jaxreplay._src.views.transitions import TransitionBatch, Transitions

__version__ = "0.3.5"

__all__ = [
    "Batch",
    "Buffer",
    "Compressed",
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
    "NewSteps",
    "OnDisk",
    "Priority",
    "Reader",
    "SequenceBatch",
    "Sequences",
    "Starts",
    "State",
    "Step",
    "Timesteps",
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
    "since",
    "size",
    "static",
    "update_extras",
    "update_priorities",
    "update_rewards",
    "with_relabeled_copies",
]
