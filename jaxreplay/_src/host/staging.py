"""Decides how each checked write reaches the state: as a record that waits, or at once."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxreplay._src.base.devices import allowing
from jaxreplay._src.episodes.state import State, check_takes_steps
from jaxreplay._src.functions.in_place import Write, write
from jaxreplay._src.functions.write import append_write, ending_write, step_write
from jaxreplay._src.host.aligned import aligned_copy
from jaxreplay._src.host.keeper import Keeper, traced_error
from jaxreplay._src.host.tape import Format

# Replaying more steps than this one by one takes longer than compiling a write of their length.
_MAX_WAITING_STEPS = 1000
# Waiting takes two more copies of a write's bytes. Past this, a call of its own costs less.
_MAX_RECORD_BYTES = 2**20


class Staging:
    """A write with a mask and one without would compile separately, so each gets a mask here."""

    def __init__(self, keeper: Keeper) -> None:
        self._keeper, self.schema = keeper, keeper.abstract.schema
        axes = tuple(self.schema.axes.values())
        self._all_envs = np.ones(axes, bool)
        step = self.schema.example
        if offload := keeper.abstract.offload:
            obs = offload.stored_type(step.obs)
            step = step.replace(obs=obs, next_obs=obs)
        step = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(axes + leaf.shape, leaf.dtype), step)
        self._step_format = Format.of(step_write(step, self._all_envs))
        # The arguments of a write of steps are the steps and then their mask.
        self._mask_at = len(self.schema.leaves)
        self._usual_length: int | None = None

    def add(self, step: Any, mask: Any, errors: Any) -> None:
        if errors is not None:
            mask = self._all_envs if mask is None else mask
            checked = append_write(self._keeper.abstract, step, mask, errors, timed=False)
            return self._append(checked, functools.partial(self.submit, adds=True))
        leaves, mask = self.schema.conform_leaves(step, mask, timed=False, copy=False)
        self.add_leaves(leaves, self._all_envs if mask is None else mask)

    def add_leaves(self, leaves: Sequence[Any], mask: Any) -> None:
        """`add`, for the leaves of a step that have the stored shapes and dtypes."""
        check_takes_steps(self._keeper.abstract)
        form = self._step_format
        if form and (arrays := _on_host(leaves, mask)):
            self._stage_or_run(form, arrays, added=arrays[self._mask_at])
        else:
            # JAX may read host arrays after the call has returned, when the caller reuses them.
            leaves = [leaf.copy() if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
            self._run(step_write(self.schema.treedef.unflatten(leaves), mask.copy()))

    def extend(self, steps: Any, mask: Any, errors: Any) -> int:
        """Writes the steps, and gives the length of their time axis."""
        checked = append_write(self._keeper.abstract, steps, mask, errors, timed=True)
        steps, mask, errors = checked.arguments
        axes = self.schema.leading_axes(steps)
        mask = np.ones(axes, bool) if mask is None else mask
        self._append(checked._replace(arguments=(steps, mask, errors)), self._submit_block)
        return axes[0]

    def _append(self, checked: Write, submit: Callable[[Write], None]) -> None:
        """Passes on a write of steps, whose frames a subclass takes out first."""
        submit(checked)

    def _submit_block(self, checked: Write) -> None:
        steps, mask, errors = checked.arguments
        length = len(mask)
        form = Format.of(checked) if 0 < length <= _MAX_WAITING_STEPS else None
        if not form or not (
            arrays := _on_host(jax.tree.leaves(steps), *jax.tree.leaves((mask, errors)))
        ):
            return self._run(checked)
        # A format compiles anew for each length, so only the first length gets one of its own.
        # Other blocks wait as single steps.
        self._usual_length = self._usual_length or length
        added = arrays[self._mask_at].sum(0)
        if length == self._usual_length:
            self._stage_or_run(form, arrays, added)
        elif form.nbytes > _MAX_RECORD_BYTES * length:
            self._run_copied(form, arrays)
        else:
            single = form.of_one_step()
            self._keeper.stage(single, *map(single.pack, zip(*arrays, strict=True)), added=added)

    def end_episode(self, mask: Any) -> None:
        self.submit(ending_write(self._keeper.abstract, self._all_envs if mask is None else mask))

    def submit(self, checked: Write, *, adds: bool = False) -> None:
        """Any write but an `extend`. One that `adds` a step must come with a mask."""
        form = Format.of(checked)
        if form and (arrays := _on_host(jax.tree.leaves(checked.arguments))):
            self._stage_or_run(form, arrays, added=arrays[self._mask_at] if adds else 0)
        else:
            self._run(checked)

    def _stage_or_run(self, form: Format, arrays: Sequence[np.ndarray], added: Any) -> None:
        if form.nbytes <= _MAX_RECORD_BYTES:
            self._keeper.stage(form, form.pack(arrays), added=added)
        else:
            self._run_copied(form, arrays)

    def _run_copied(self, form: Format, arrays: Sequence[np.ndarray]) -> None:
        self._run(form.write_of(list(map(aligned_copy, arrays))))

    def _run(self, checked: Write) -> None:
        self._keeper.run(_Writer(checked.update, checked.env_axis), *checked.arguments)
        self._keeper.writes += 1


def _on_host(leaves: Sequence[Any], *more: Any) -> list[Any] | None:
    """All as NumPy arrays; or None if the `leaves` are better left on their devices.

    Fetching from an accelerator is worth it only where others are on the host already, such as an
    action beside an env's arrays.
    """
    arrays = [*leaves, *more]
    on_devices = [array for array in arrays if type(array) is not np.ndarray]
    if not on_devices:
        return arrays
    if any(isinstance(array, jax.core.Tracer) for array in on_devices):
        raise traced_error()
    if not any(map(_is_on_host, leaves)):
        return None
    if jax.process_count() > 1 and not all(map(_is_on_host, on_devices)):
        return None
    with allowing(jax.transfer_guard_device_to_host):
        return list(map(np.asarray, arrays))


def _is_on_host(array: Any) -> bool:
    if not isinstance(array, jax.Array):
        return True
    devices: Any = array.sharding.device_set
    device, *others = devices
    return device.platform == "cpu" and not others


@dataclasses.dataclass(frozen=True)
class _Writer:
    update: Callable[..., State]
    env_axis: int | None

    def __call__(self, state: State, keys: Any, *arguments: Any) -> tuple[State, None]:
        return write(state, Write(self.update, arguments, self.env_axis)), None
