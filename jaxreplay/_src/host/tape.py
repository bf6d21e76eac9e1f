"""Writes as bytes, so that any number of them reach a compiled call in one array.

A call from Python pays for each array that goes in, and compiles anew for each shape. So each write
becomes a record: the number of its format, then the bytes of its arguments. A tape of fixed length
holds records end to end, and a compiled loop replays them in order until it meets the number 0.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay._src.episodes.state import State
from jaxreplay._src.functions.in_place import Write, write
from jaxreplay._src.host.aligned import Reel

_WORD = 4  # In bytes. Every array of a record starts at a multiple of it.
_END = bytes(_WORD)
_numbers = itertools.count(1)

_Carry = tuple[State, Array]


class Field(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def padded_bytes(self) -> int:
        return self.nbytes + -self.nbytes % _WORD


class Format:
    """The layout of the records of all writes that differ only in their values."""

    def __init__(self, like: Write, fields: tuple[Field, ...], treedef: Any) -> None:
        self._like, self.fields, self._treedef = like, fields, treedef
        self.number = next(_numbers)
        # A record's parts, with a gap for each array before its padding.
        self._parts: list[Any] = [np.uint32(self.number).tobytes()]
        for field in fields:
            self._parts += None, bytes(field.padded_bytes - field.nbytes)
        self.nbytes = _WORD + sum(field.padded_bytes for field in fields)

    @staticmethod
    def of(checked: Write) -> Format | None:
        """None if an argument has a dtype that NumPy and JAX do not lay out alike."""
        leaves, treedef = jax.tree.flatten(checked.arguments)
        types = tuple((getattr(x, "shape", ()), getattr(x, "dtype", None)) for x in leaves)
        return _format(checked.update, checked.env_axis, types, treedef)

    def of_one_step(self) -> Format:
        """From the format of an `extend`, that of one `add` of the same kind."""
        types = tuple((field.shape[1:], field.dtype) for field in self.fields)
        single = _format(self._like.update, 0, types, self._treedef)
        assert single is not None
        return single

    def write_of(self, leaves: Sequence[Any]) -> Write:
        """The write whose arguments have these leaves."""
        return self._like._replace(arguments=self._treedef.unflatten(leaves))

    def pack(self, arrays: Sequence[Any]) -> bytes:
        """The record of a write whose arguments have these leaves."""
        parts = self._parts.copy()
        parts[1::2] = map(np.ascontiguousarray, arrays)
        return b"".join(parts)

    def check(self, state: State) -> None:
        """Raises now what a replay would raise later, when it would block all writes behind it."""
        tape = jax.ShapeDtypeStruct((self.nbytes,), np.uint8)
        jax.eval_shape(self.replay, tape, state, np.int32(0))

    def replay(self, tape: Array, state: State, offset: Array) -> _Carry:
        """Applies the record at `offset`, and gives the offset of the next."""
        leaves, at = [], _WORD
        for field in self.fields:
            leaves.append(read_field(tape, offset + at, field))
            at += field.padded_bytes
        return write(state, self.write_of(leaves)), offset + at


@functools.cache
def _format(
    update: Callable[..., State], env_axis: int | None, types: tuple[Any, ...], treedef: Any
) -> Format | None:
    if not all(is_plain(dtype) for _, dtype in types):
        return None
    return Format(Write(update, (), env_axis), tuple(map(Field._make, types)), treedef)


def is_plain(dtype: Any) -> bool:
    """Whether NumPy and JAX lay `dtype` out alike.

    That is not so for Python numbers, PRNG keys, dtypes of a few bits, and 64 bits without x64.
    """
    if not isinstance(dtype, np.dtype) or dtype != jax.dtypes.canonicalize_dtype(dtype):
        return False
    return jax.dtypes.itemsize_bits(dtype) == 8 * dtype.itemsize


@dataclasses.dataclass(frozen=True)
class Tape:
    """The layout of tapes for records of some formats, after a header."""

    formats: tuple[Format, ...]
    min_bytes: int

    @functools.cached_property
    def room(self) -> int:
        """The bytes of records that fit, which is at least one of each format."""
        return max(self.min_bytes, sum(form.nbytes for form in self.formats)) if self.formats else 0

    @functools.cached_property
    def _dtype(self) -> Any:
        """XLA is slow to view an array in another width, so tapes have that of most of the data."""
        fields = [field for form in self.formats for field in form.fields]
        narrow = sum(field.nbytes for field in fields if field.dtype.itemsize == 1)
        return np.uint8 if 2 * narrow > sum(field.nbytes for field in fields) else np.uint32

    def record(self, reel: Reel, header: bytes, records: Sequence[bytes]) -> tuple[np.ndarray, int]:
        """A tape of the first `records`, and how many of them fit."""
        parts, left = [header], self.room
        for record in records:
            if (left := left - len(record)) < 0:
                break
            parts.append(record)
        tape = reel.cut([*parts, _END], len(header) + self.room + _WORD, self._dtype)
        return tape, len(parts) - 1

    def replay(self, tape: Array, state: State, start: int) -> State:
        """The state after all the writes on `tape`, whose first record is at byte `start`."""

        def number_at(carry: _Carry) -> Array:
            return read_field(tape, carry[1], Field((), np.dtype(np.uint32)))

        def replay_run(carry: _Carry, form: Format) -> _Carry:
            """The records of one format that come next, if any."""
            return lax.while_loop(
                lambda carry: number_at(carry) == form.number,
                lambda carry: form.replay(tape, *carry),
                carry,
            )

        # XLA may copy the state around a `lax.switch`, so each format has a loop instead.
        def replay_runs(carry: _Carry) -> _Carry:
            return functools.reduce(replay_run, self.formats, carry)

        first = state, jnp.int32(start)
        if len(self.formats) <= 1:
            return replay_runs(first)[0]
        return lax.while_loop(lambda carry: number_at(carry) != 0, replay_runs, first)[0]


def read_field(tape: Array, offset: Array, field: Field) -> Array:
    """The array that starts at byte `offset`."""
    width = tape.dtype.itemsize
    start, length = lax.div(offset, jnp.int32(width)), -(-field.nbytes // width)
    words = lax.dynamic_slice_in_dim(tape, start, length, allow_negative_indices=False)
    return words.view(field.dtype)[: math.prod(field.shape)].reshape(field.shape)
