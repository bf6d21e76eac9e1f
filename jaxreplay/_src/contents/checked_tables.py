"""Tables from outside, which may hold anything, and what must be true of them."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay._src.base.bits import as_bits
from jaxreplay._src.contents.tables import (
    Block,
    Leaf,
    Streams,
    Table,
    observation_leaves,
    step_leaves,
)
from jaxreplay._src.episodes.records import MAX_EPISODE_LENGTH
from jaxreplay._src.episodes.state import State
from jaxreplay._src.priorities.sum_tree import MAX_MASS, MIN_MASS


class TablesError(ValueError):
    """The tables describe nothing that a state could hold."""


class EpisodeTable(NamedTuple):
    """Every episode of all streams, in the order of the tables."""

    lengths: np.ndarray
    last_serial: np.ndarray
    stops: np.ndarray
    """The entry after its last, in the tables of steps."""
    is_open: np.ndarray


class CheckedTables:
    """The tables for the abstract state `planned`. Their sizes are checked before any is read."""

    def __init__(self, planned: State, tables: Mapping[str, Table]) -> None:
        self._planned, self._tables = planned, tables
        count = planned.cursor.size.size
        self.streams = streams = Streams._make(
            self._table(f"streams/{field}", count, (), np.int64)[:] for field in Streams._fields
        )
        _check(
            (np.array(streams) >= 0)
            & (streams.steps <= np.minimum(streams.written, planned.capacity_per_env))
            & (streams.rotation < planned.capacity_per_env)
            & (streams.episodes <= streams.steps)
            & ((streams.episodes > 0) == (streams.steps > 0) * (not planned.holds_items))
            & (streams.observations <= planned.observations_per_env),
            "its counts of steps and episodes do not fit its capacity",
        )
        _check(
            ((streams.written > 0) == (streams.steps > 0))
            & (streams.is_open <= np.minimum(streams.episodes, 1))
            & (streams.unflagged_resets <= np.minimum(streams.written, 2**31 - 1))
            & ((streams.unflagged_resets == 0) | (streams.episodes > 0)),
            "its counters do not fit the steps that it holds",
        )
        self._steps = streams.steps.sum()
        for leaf in step_leaves(planned.schema):
            self._check_leaf(leaf, self._steps)
        for leaf in observation_leaves(planned.schema):
            self._check_leaf(leaf, streams.observations.sum())
        _check(
            bool(planned.priorities) or "masses" not in tables,
            "it holds masses, but declares no priorities",
        )

    def bits(self, leaf: Leaf, block: Block) -> np.ndarray:
        return block.of(self._tables[leaf.name]).view(jax.eval_shape(as_bits, leaf.type).dtype)

    @functools.cached_property
    def episodes(self) -> EpisodeTable:
        streams = self.streams
        stops = streams.episodes.cumsum()
        lengths = self._table("episode_lengths", stops[-1], (), np.int32)[:]
        # Only a stream's oldest episode can have lost steps, so count back from its newest.
        stream = np.repeat(np.arange(len(stops)), streams.episodes)
        total = lengths.cumsum(dtype=np.int64)
        later_steps = total[stops[stream] - 1] - total
        is_oldest = np.diff(stream, prepend=-1) > 0
        steps_so_far = streams.steps[stream] - later_steps
        last_serial = streams.written[stream] - later_steps
        _check(
            (lengths > 0)
            & (lengths <= np.minimum(last_serial, MAX_EPISODE_LENGTH))
            & (steps_so_far > 0)
            & (~is_oldest | (steps_so_far <= lengths)),
            "its episode lengths do not add up to its steps",
        )
        is_open = (later_steps == 0) & (streams.is_open[stream] > 0)
        step_stops = streams.steps.cumsum()[stream] - later_steps
        return EpisodeTable(lengths, last_serial.astype(np.uint32), step_stops, is_open)

    def flags(self, block: Block) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The episode of each of the block's steps, and its `terminated` and `truncated`."""
        step = np.arange(block.start, block.stop)
        episode = np.searchsorted(self.episodes.stops, step, side="right")
        is_last = (step == self.episodes.stops[episode] - 1) & ~self.episodes.is_open[episode]
        # As bytes, since a bool in a file may hold any of their values.
        terminated, truncated = (
            block.of(self._table(name, self._steps, (), bool)).view(np.uint8)
            for name in ("terminated", "truncated")
        )
        _check(
            (terminated | truncated) <= is_last,
            "a step is terminated or truncated, but does not end its episode",
        )
        return episode, terminated, truncated

    def masses(self, block: Block, signed: bool) -> np.ndarray:
        values = block.of(self._table("masses", self._steps, (), np.float32))
        is_mass = _is_mass(np.abs(values) if signed else values)
        _check((values == 0) | is_mass, "its masses are NaN or out of range")
        return values

    def priority_scalar(self, name: str) -> np.ndarray:
        like = getattr(self._planned.priorities, name)
        values = self._table(f"priority/{name}", like.size, (), like.dtype)[:]
        if name == "largest":
            _check(_is_mass(values), "its largest mass is NaN or out of range")
        _check(np.isfinite(values) & (values >= 0), f"its {name} is negative or not finite")
        return values

    def _check_leaf(self, leaf: Leaf, count: Any) -> None:
        # Up to 0.3.4, a state that had been pickled or deep-copied saved every leaf as its bits.
        table = self._tables.get(leaf.name)
        has_bits = table is not None and table.dtype == leaf.bits_type[1]
        self._table(leaf.name, count, *(leaf.bits_type if has_bits else leaf.stored_type))

    def _table(self, name: str, count: Any, shape: tuple[int, ...], dtype: Any) -> Table:
        table, expected = self._tables.get(name), f"{np.dtype(dtype)}{[int(count), *shape]}"
        held = "nothing" if table is None else f"{table.dtype}{list(table.shape)}"
        _check(held == expected, f"it declares {expected} for {name}, but holds {held}")
        return self._tables[name]


def _check(holds: Any, problem: str) -> None:
    if not np.all(holds):
        raise TablesError(problem)


def _is_mass(values: np.ndarray) -> np.ndarray:
    return (values >= MIN_MASS) & (values <= MAX_MASS)
