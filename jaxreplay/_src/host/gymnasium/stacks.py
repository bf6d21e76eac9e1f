"""Stores one frame of each stack, and checks that a view could rebuild the others."""

from typing import Any, NamedTuple

import numpy as np

from jaxreplay._src.host.gymnasium.spaces import Leaf

# Comparing whole stacks is slow, so most steps compare one frame. The first this many steps compare
# all frames, and then one step in this many, which is enough to find an env that stacks otherwise.
_WHOLE_CHECKS = 32

_REMEDY = (
    "Check frame_axis, which may be a dict with None for leaves that are no stacks. Make the "
    "stacker the last wrapper inside the Recorder, or leave frame_axis out to store stacks whole."
)


class Seen(NamedTuple):
    """What is kept of the latest observation, as lists of leaves."""

    stored: list[np.ndarray]
    recurring: list[np.ndarray]
    """For each leaf that is a stack, its newest frames, which the next stack must have too."""


class Stacks:
    """Observations come as lists of leaves, in which frames follow any env axis, oldest first."""

    def __init__(self, leaves: list[Leaf], axes: tuple[int, ...]) -> None:
        self.names = {i: leaf.name for i, leaf in enumerate(leaves) if leaf.frame_axis is not None}
        self._envs: tuple[Any, ...] = (slice(None),) * len(axes)
        self._paddings = {"zeros", "edge"}
        self._count = 0

    def newest(self, obs: list[np.ndarray]) -> list[np.ndarray]:
        return [x[*self._envs, -1, ...] if i in self.names else x for i, x in enumerate(obs)]

    def keep(self, obs: list[np.ndarray]) -> Seen:
        """What the next step needs of `obs`, as copies, since an env may reuse its arrays."""
        if not self.names:
            return Seen([leaf.copy() for leaf in obs], [])
        self._count += 1
        whole = self._count < _WHOLE_CHECKS or self._count % _WHOLE_CHECKS == 0
        kept = list(obs)
        for i in self.names:
            frames = obs[i].shape[len(self._envs)]
            kept[i] = obs[i][*self._envs, -max(frames - 1, 1) if whole else -1 :]
        kept = [leaf.copy() for leaf in kept]
        return Seen(self.newest(kept), [kept[i] for i in self.names])

    def check_shift(self, before: Seen, obs: list[np.ndarray], among: np.ndarray) -> None:
        """In the envs `among`, each stack must be the one before it, moved on by one frame."""
        for (i, name), recurring in zip(self.names.items(), before.recurring, strict=True):
            earlier = obs[i][*self._envs, -1 - recurring.shape[len(self._envs)] : -1]
            if earlier.size and not _equal(earlier, recurring, among):
                raise ValueError(
                    f"{name} is not the previous stack with one new frame at its end, so it could "
                    f"not be rebuilt from single frames. {_REMEDY}"
                )

    def check_start(self, obs: list[np.ndarray], among: np.ndarray) -> None:
        """In the envs `among`, each stack must be one frame after padding, of one kind for all."""
        if not np.count_nonzero(among):
            return
        for i, name in self.names.items():
            stacks = obs[i][among]
            padding = {"zeros": np.zeros((), stacks.dtype), "edge": stacks[:, -1:]}
            fitting = {kind for kind in self._paddings if _equal(stacks[:, :-1], padding[kind])}
            if not fitting:
                raise ValueError(
                    f"{name} starts an episode with a stack that is not one frame after padding "
                    f"({' or '.join(sorted(self._paddings))}), so it could not be rebuilt. Stacks "
                    "that run on after a lost life do that, and steps taken in a wrapper's reset. "
                    f"{_REMEDY}"
                )
            self._paddings = fitting


def _equal(a: np.ndarray, b: np.ndarray, among: Any = ...) -> bool:
    same = a == b
    if a.dtype.kind == "f":
        same |= np.isnan(a) & np.isnan(b)
    return bool(same.all() or same[among].all())
