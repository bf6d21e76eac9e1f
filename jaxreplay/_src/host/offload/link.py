"""How compiled code reaches the frames on the host."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.xla_metadata import set_xla_metadata

from jaxreplay._src.base.pytrees import PyTree
from jaxreplay._src.episodes.state import outlived_error
from jaxreplay._src.host.offload.frames import Frames, code_as_compared
from jaxreplay._src.host.program import NEVER_RAISES

_CODE = jax.ShapeDtypeStruct((), np.uint32)
_NOT_SELF_CONTAINED = (
    "This state's frames are offloaded, so a pickle or a checkpoint of it would lack them. Use the "
    "Buffer's save, or its snapshot(), which holds the frames."
)


@dataclasses.dataclass
class Failures:
    """Where guarded reads leave their errors."""

    latest: BaseException | None = None


class _NoCheckpointName(str):
    """A dict key that stops checkpointers, since they call `str` on each key to name its array."""

    def __str__(self) -> NoReturn:
        raise TypeError(_NOT_SELF_CONTAINED)


class Link:
    """The `episodes.state.Offload` of a `Buffer`.

    JAX's caches keep static fields alive, so it refers to its frames weakly.
    """

    fingerprint: str = _NoCheckpointName("offloaded frames")

    def __init__(
        self, name: str, leaves: Mapping[int, Any], frames: Frames, failures: Failures
    ) -> None:
        self.name, self.leaves = name, leaves
        self.frame_bytes = sum(shelf.frame_bytes for shelf in frames.shelves.values())
        self._frames, self._failures = weakref.ref(frames), failures
        self._is_guarded = False

    @functools.cached_property
    def guarded(self) -> Link:
        twin = object.__new__(Link)
        vars(twin).update(vars(self), _is_guarded=True)
        return twin

    @property
    def is_closed(self) -> bool:
        frames = self._frames()
        return frames is None or frames.is_closed

    @property
    def nbytes(self) -> int:
        return self.open().nbytes

    def open(self) -> Frames:
        frames = self._frames()
        if frames is None or frames.is_closed:
            raise outlived_error()
        return frames

    def stored_type(self, obs: PyTree) -> PyTree:
        return self._map(lambda *_: _CODE, obs)

    def as_compared(self, obs: PyTree) -> PyTree:
        def compared(leaf: int, codes: Array) -> Array:
            if codes.shape[2:] != () or codes.dtype != _CODE.dtype:
                raise ValueError(
                    "This state's frames are offloaded, and only its Buffer can store more. Add "
                    "steps with the Buffer's add or extend, outside apply, or to its snapshot()."
                )
            return code_as_compared(codes)

        return self._map(compared, obs)

    def with_frames(self, obs: PyTree, env: Array, valid: Array) -> PyTree:
        def fetched(leaf: int, codes: Array) -> Array:
            like = self.leaves[leaf]
            # Each argument costs a transfer, so there is one. Env 0 stands for a row to leave out.
            envs = jnp.where(valid, env + 1, 0).astype(jnp.uint32)
            requests = jnp.stack(jnp.broadcast_arrays(envs, codes), -1)
            # At most 32 bits, since XLA's threads do not see an enclosing `jax.enable_x64`.
            word = np.dtype(f"u{min(like.dtype.itemsize, 4)}")
            count = like.size * like.dtype.itemsize // word.itemsize
            words = jax.ShapeDtypeStruct((*requests.shape[:-1], count), word)
            fetch = functools.partial(self._fetch, leaf, word)
            with set_xla_metadata(**{NEVER_RAISES: True} if self._is_guarded else {}):
                bits = jax.pure_callback(fetch, words, requests, vmap_method="expand_dims")
            return bits.view(like.dtype).reshape(*words.shape[:-1], *like.shape)

        return self._map(fetched, obs)

    def read(self, leaf: int, env: np.ndarray, codes: np.ndarray) -> np.ndarray:
        return self.open().read(leaf, env, codes)

    def restore(self, leaf: int, env: np.ndarray, number: np.ndarray, frames: np.ndarray) -> Any:
        return self.open().restore(leaf, env, number, frames)

    def __reduce__(self) -> NoReturn:
        raise TypeError(_NOT_SELF_CONTAINED)

    def _fetch(self, leaf: int, word: np.dtype, requests: Array) -> np.ndarray:
        """Runs in one of XLA's threads, while another may hold the buffer's lock and wait."""
        like, count = self.leaves[leaf], requests.size // 2
        shape = (count, like.size * like.dtype.itemsize)
        try:
            envs, codes = np.asarray(requests).reshape(count, 2).T
            if envs.all():
                frames = self.read(leaf, envs - 1, codes)
            else:
                frames, wanted = np.zeros(shape, np.uint8), envs > 0
                frames[wanted] = self.read(leaf, envs[wanted] - 1, codes[wanted])
        except BaseException as error:
            if not self._is_guarded:
                raise
            self._failures.latest, frames = error, np.zeros(shape, np.uint8)
        return frames.view(word).reshape(*requests.shape[:-1], shape[1] // word.itemsize)

    def _map(self, function: Callable[[int, Any], Any], obs: PyTree) -> PyTree:
        """`obs`, with `function(number, leaf)` in place of each offloaded leaf."""
        leaves, treedef = jax.tree.flatten(obs)
        for number in self.leaves:
            leaves[number] = function(number, leaves[number])
        return jax.tree.unflatten(treedef, leaves)
