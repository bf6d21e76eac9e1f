"""What a `Buffer` keeps for its `offload`, and the ways to a state that uses it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxreplay._src.contents.copying import copied
from jaxreplay._src.contents.export import streams_of
from jaxreplay._src.contents.layout import Layout
from jaxreplay._src.episodes.state import State
from jaxreplay._src.functions.create import init, init_items
from jaxreplay._src.host.offload.compressed import Compressed, CompressedShelf
from jaxreplay._src.host.offload.frames import Frames, chunk_frames_for
from jaxreplay._src.host.offload.link import Failures, Link
from jaxreplay._src.host.offload.on_disk import DiskShelf, Folder, OnDisk
from jaxreplay._src.host.offload.shelf import Shelf
from jaxreplay._src.host.tape import is_plain
from jaxreplay._src.inputs.step import Step

Fill = Callable[[Callable[[Layout], Layout]], State]
"""Makes a state, in the layout that its argument gives for the usual one."""

_MIN_FRAME_BYTES = 1000


class Store:
    """Owns the folder, if there is one, and the frames of the buffer's current state."""

    def __init__(self, offload: Compressed | OnDisk) -> None:
        if not isinstance(offload, Compressed | OnDisk):
            raise TypeError(
                "offload must be jaxreplay.Compressed(), jaxreplay.OnDisk(folder) or None, got "
                f"{offload!r}."
            )
        self.offload, self._failures = offload, Failures()
        self._folder = Folder(offload.folder) if isinstance(offload, OnDisk) else None
        self.frames = Frames({}, 0, 1)

    def filled(self, fill: Fill) -> tuple[State, Frames]:
        """A new state, and its frames for `take`."""
        made: list[Frames] = []

        def offloaded(layout: Layout) -> Layout:
            leaves, chunk_frames = _large_leaves(layout), chunk_frames_for(layout.capacity_per_env)
            envs = layout.schema.num_envs or 1
            shelves = {
                number: self._shelf(leaf, chunk_frames, envs * layout.capacity_per_env)
                for number, leaf in leaves.items()
            }
            made.append(Frames(shelves, envs, chunk_frames))
            link = Link(type(self.offload).__name__, leaves, made[0], self._failures)
            return dataclasses.replace(layout, offload=link if leaves else None)

        try:
            state = fill(offloaded)
            made[0].resume(streams_of(state))
        except BaseException:
            # A traceback would keep them alive, and with them perhaps a disk full.
            for frames in made:
                frames.close()
            raise
        return state, made[0]

    def take(self, frames: Frames) -> None:
        """Goes on with these frames, and frees the former ones."""
        former, self.frames = self.frames, frames
        former.close()

    def has_newest(self, state: State) -> bool:
        """Whether a state that uses these frames has every step so far, unlike an old copy."""
        return self.frames.ends_at(np.array(state.cursor.serial))

    def watch[T](self) -> Callable[[T], T]:
        """Gives a function that waits for a call started after now, and raises if a read failed."""
        before = self._failures.latest

        def confirmed(result: T) -> T:
            jax.block_until_ready(result)
            if (failure := self._failures.latest) is not before:
                raise OSError(
                    f"Offloaded frames could not be read ({failure!r}), so this call gives no "
                    "result. The buffer is still usable, but a function given to apply has seen "
                    "zeros for them. If this recurs, load the buffer from its last save."
                ) from failure
            return result

        return confirmed

    def close(self) -> None:
        self.frames.close()
        if self._folder:
            self._folder.release()

    def _shelf(self, leaf: Any, chunk_frames: int, capacity: int) -> Shelf[Any]:
        frame_bytes = leaf.size * leaf.dtype.itemsize
        if self._folder:
            return DiskShelf(frame_bytes, chunk_frames, self._folder.path)
        return CompressedShelf(frame_bytes, chunk_frames, capacity)


def empty(example: Any, capacity: int, options: dict[str, Any]) -> Fill:
    """An empty state, as `init` or `init_items` would make it, but with no room for frames."""
    create: Any = init if isinstance(example, Step) else init_items

    def fill(adapt: Callable[[Layout], Layout]) -> State:
        layout = adapt(Layout.of(jax.eval_shape(lambda: create(example, capacity, **options))))
        step, offload = layout.schema.example, layout.offload
        obs = offload.stored_type(step.obs) if offload else step.obs
        state = create(step.replace(obs=obs, next_obs=obs), capacity, **options)
        fingerprint = layout.abstract().fingerprint
        return state.replace(schema=layout.schema, fingerprint=fingerprint, offload=offload)

    return fill


def copy_of(state: State) -> Fill:
    plain = dataclasses.replace(Layout.of(state), offload=None)
    return lambda adapt: copied(state, adapt(plain))


def _large_leaves(layout: Layout) -> dict[int, Any]:
    """The types of the leaves to offload, by their number within an observation."""
    if layout.schema.holds_items:
        raise ValueError(
            "offload keeps observations, but this buffer holds plain items. Leave it out, or "
            "store each item as the obs and next_obs of a Step."
        )
    if layout.shards.sharding is not None:
        raise ValueError(
            "offload keeps frames on one host, so the state cannot be sharded. Leave sharding out, "
            "and split the batches with batch_sharding. With several processes, give each a buffer."
        )
    return {
        number: leaf
        for number, leaf in enumerate(jax.tree.leaves(layout.schema.example.obs))
        if is_plain(leaf.dtype) and leaf.size * leaf.dtype.itemsize >= _MIN_FRAME_BYTES
    }
