"""Numbers each env's frames in the order of their arrival, and knows when they may be freed.

A frame here is all the large leaves of one observation. The state holds a code in place of each
such leaf: twice the frame's number, plus 1 if it equals the frame before it up to rounding.
"""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxreplay._src.contents.tables import Streams
from jaxreplay._src.host.offload.shelf import Shelf

_NUMBERS = 2**31
_MAX_CHUNK_FRAMES = 256
# Each env has two chunks that are only partly in use, which should be a small share of all.
_MIN_CHUNKS_PER_ENV = 64

Frame = list[bytes]


def number_of(code: Any) -> Any:
    return code >> 1


def code_as_compared(code: Any) -> Any:
    """The code of the frame before, where this one equals it up to rounding."""
    return code - 3 * (code & 1)


def chunk_frames_for(capacity_per_env: int) -> int:
    """A power of two, so that a chunk ends where the numbers wrap."""
    frames = min(max(capacity_per_env // _MIN_CHUNKS_PER_ENV, 1), _MAX_CHUNK_FRAMES)
    return 1 << frames.bit_length() - 1


class _Tail(NamedTuple):
    """How far an env has got."""

    frames: int = 0
    steps: int = 0
    newest: Frame | None = None


class _Opening(NamedTuple):
    """The start of a chunk. No step after `step` uses the env's earlier chunks."""

    step: int
    chunk: int


@dataclasses.dataclass
class Draft:
    """The changes of one write, which count only once the state is sure to get that write."""

    tails: dict[int, _Tail] = dataclasses.field(default_factory=dict)
    openings: list[tuple[int, _Opening]] = dataclasses.field(default_factory=list)


class Frames:
    """The offloaded frames of one state. Its buffer's lock guards all but `read`.

    Attributes:
        shelves: By the number of the leaf within an observation.
        evicted: The chunks that no step needs once the waiting writes are in the state.
    """

    def __init__(self, shelves: Mapping[int, Shelf[Any]], envs: int, chunk_frames: int) -> None:
        self.shelves, self._chunk_frames = shelves, chunk_frames
        self.evicted: list[int] = []
        self.is_closed = False
        self._tails = [_Tail()] * envs
        self._unseen = np.zeros(envs, np.int64)  # Steps that were evicted before `resume`.
        self._openings = [collections.deque[_Opening]() for _ in range(envs)]

    @property
    def nbytes(self) -> int:
        return sum(shelf.nbytes for shelf in self.shelves.values())

    def ends_at(self, serial: np.ndarray) -> bool:
        """Whether a state whose envs' newest steps have these serial numbers has all the steps."""
        written = self._unseen + [tail.steps for tail in self._tails]
        return np.array_equal(written.astype(serial.dtype), serial)

    def read(self, leaf: int, env: np.ndarray, codes: np.ndarray) -> np.ndarray:
        return self.shelves[leaf].read(
            _key(env.astype(np.int64), number_of(codes.astype(np.int64)))
        )

    def add_step(
        self,
        draft: Draft,
        env: int,
        obs: Frame,
        next_obs: Frame,
        is_close: Callable[[Frame, Frame], bool],
    ) -> tuple[int, int]:
        """Stores a step's frames, and gives their codes.

        Only the state knows whether the step starts an episode, in which case it needs the exact
        `obs`. So that is stored unless its very bytes are there already.
        """
        count, step, newest = draft.tails.get(env, self._tails[env])
        is_rounded = False
        if obs != newest:
            is_rounded = newest is not None and is_close(newest, obs)
            self._put(draft, env, step, count, obs)
            count += 1
        self._put(draft, env, step, count, next_obs)
        draft.tails[env] = _Tail(count + 1, step + 1, next_obs)
        return _code(count - 1) + is_rounded, _code(count)

    def commit(self, draft: Draft, capacity_per_env: int) -> None:
        for env, opening in draft.openings:
            self._openings[env].append(opening)
        for env, tail in draft.tails.items():
            self._tails[env], openings = tail, self._openings[env]
            while len(openings) > 1 and openings[1].step < tail.steps - capacity_per_env:
                self.evicted.append(openings.popleft().chunk)

    def discard(self, draft: Draft) -> None:
        """Frees the draft's new chunks. What it added to older ones will be overwritten."""
        self._drop([opening.chunk for _, opening in draft.openings])

    def free_evicted(self) -> None:
        self._drop(self.evicted)
        self.evicted = []

    def restore(self, leaf: int, env: np.ndarray, number: np.ndarray, frames: np.ndarray) -> Any:
        """Stores one leaf of saved frames, and gives their codes. `resume` follows the last."""
        for key, frame in zip(_key(env.astype(np.int64), number).tolist(), frames, strict=True):
            self.shelves[leaf].put(key, frame.tobytes())
        return _code(number).astype(np.uint32)

    def resume(self, streams: Streams) -> None:
        """Goes on after the restored frames."""
        self._unseen = streams.written - streams.steps
        counts = zip(streams.observations.tolist(), streams.steps.tolist(), strict=True)
        for env, (count, steps) in enumerate(counts):
            if count:
                key = np.array([_key(env, count - 1)])
                newest = [shelf.read(key).tobytes() for shelf in self.shelves.values()]
                self._tails[env] = _Tail(count, steps, newest)
            # Each step adds at least one frame, so step n uses none before frame n.
            self._openings[env].extend(
                _Opening(min(number, steps), _key(env, number) // self._chunk_frames)
                for number in range(0, count, self._chunk_frames)
            )

    def close(self) -> None:
        self.is_closed = True
        for shelf in self.shelves.values():
            shelf.close()

    def _put(self, draft: Draft, env: int, step: int, number: int, frame: Frame) -> None:
        key = _key(env, number)
        if key % self._chunk_frames == 0:
            draft.openings.append((env, _Opening(step, key // self._chunk_frames)))
        for shelf, leaf in zip(self.shelves.values(), frame, strict=True):
            shelf.put(key, leaf)

    def _drop(self, chunks: Sequence[int]) -> None:
        for shelf in self.shelves.values():
            for chunk in chunks:
                shelf.drop(chunk)


def _key(env: Any, number: Any) -> Any:
    return env * _NUMBERS + number % _NUMBERS


def _code(number: Any) -> Any:
    return 2 * (number % _NUMBERS)
