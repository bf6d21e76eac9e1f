"""Takes the frames out of steps on their way to the state."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._src.base.devices import allowing
from jaxreplay._src.base.pytrees import is_concrete
from jaxreplay._src.episodes.continuity import continues
from jaxreplay._src.episodes.state import check_takes_steps
from jaxreplay._src.functions.in_place import Write
from jaxreplay._src.host.keeper import Keeper, traced_error
from jaxreplay._src.host.offload.frames import Draft, Frame
from jaxreplay._src.host.offload.store import Store
from jaxreplay._src.host.signals import HeldSignals
from jaxreplay._src.host.staging import Staging


class OffloadStaging(Staging):
    def __init__(self, keeper: Keeper, store: Store) -> None:
        super().__init__(keeper)
        self._store, step = store, self.schema.example
        self._types = [jax.tree.leaves(step.obs)[number] for number in store.frames.shelves]
        # Where the offloaded leaves are among those of a step.
        next_obs = len(jax.tree.leaves((step.obs, step.action, step.reward)))
        self._places = [start + at for start in (0, next_obs) for at in store.frames.shelves]

    def add_leaves(self, leaves: Sequence[Any], mask: Any) -> None:
        check_takes_steps(self._keeper.abstract)
        self._offload(leaves, mask, super().add_leaves)

    def _append(self, checked: Write, submit: Callable[[Write], None]) -> None:
        steps, mask, errors = checked.arguments

        def write(leaves: list[Any], mask: np.ndarray) -> None:
            arguments = self.schema.treedef.unflatten(leaves), mask, errors
            submit(checked._replace(arguments=arguments))

        self._offload(jax.tree.leaves(steps), mask, write)

    def _offload(
        self, leaves: Sequence[Any], mask: Any, write: Callable[[list[Any], np.ndarray], None]
    ) -> None:
        """Stores the frames and calls `write` with their codes: both take effect, or neither."""
        keeper, draft = self._keeper, Draft()
        mask, *large = _fetched([mask, *(leaves[place] for place in self._places)])
        with keeper.lock, HeldSignals():
            keeper.check_open()
            frames = self._store.frames
            if frames.evicted:
                # A draw may ask for them until the writes that evict them have run.
                keeper.flush()
                keeper.wait()
                frames.free_evicted()
            writes = keeper.writes
            try:
                leaves = list(leaves)
                codes = self._codes(draft, large, mask)
                for i, place in enumerate(self._places):
                    leaves[place] = codes[i // len(self._types), ...]
                write(leaves, mask)
            finally:
                if keeper.writes == writes:
                    frames.discard(draft)
                else:
                    frames.commit(draft, keeper.abstract.capacity_per_env)

    def _codes(self, draft: Draft, large: list[np.ndarray], mask: np.ndarray) -> np.ndarray:
        """Those of `obs` and of `next_obs`, as `[2, *mask.shape]`."""
        codes, count = np.zeros((2, *mask.shape), np.uint32), len(self._types)
        entries: Any = itertools.product(*map(range, mask.shape))
        for at in itertools.compress(entries, mask.ravel().tolist()):
            both = [leaf[at].tobytes() for leaf in large]
            env = at[-1] if self.schema.num_envs else 0
            codes[:, *at] = self._store.frames.add_step(
                draft, env, both[:count], both[count:], self._is_close
            )
        return codes

    def _is_close(self, previous: Frame, obs: Frame) -> bool:
        """Whether the state would take two frames with different bytes for the same."""
        pairs = zip(previous, obs, self._types, strict=True)
        if any(a != b and like.dtype.kind in "iu" for a, b, like in pairs):
            return False
        arrays = [
            [np.frombuffer(leaf, like.dtype) for leaf, like in zip(frame, self._types, strict=True)]
            for frame in (previous, obs)
        ]
        with self._keeper.shielded():
            return bool(_continues(*arrays))


@jax.jit
def _continues(previous: list[Any], obs: list[Any]) -> Any:
    return continues(lambda: previous, obs, among=jnp.bool_(True))


def _fetched(arrays: list[Any]) -> list[np.ndarray]:
    if all(type(array) is np.ndarray for array in arrays):
        return arrays
    if not is_concrete(arrays):
        raise traced_error()
    with allowing(jax.transfer_guard_device_to_host):
        return list(map(np.asarray, arrays))
