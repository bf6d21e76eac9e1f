"""Keeps a state on the device that it was made on, and brings its inputs there."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jaxreplay._src.base.pytrees import PyTree, is_concrete


def created_on[T](device: Any, sharding: Any, create: Callable[[], T]) -> T:
    """`create()`, committed to `device`, or to the one that `jax.default_device` has chosen."""
    if device is not None and sharding is not None:
        raise ValueError("Pass device or sharding, not both. A sharding names its own devices.")
    if device is not None and not isinstance(device, jax.Device):
        raise TypeError(
            f'device must be one JAX device, such as jax.devices("cpu")[0], got {device!r}. To '
            "split a buffer over several, pass sharding."
        )
    device = device or jax.default_device.value
    if device is None or sharding is not None:
        return create()
    if isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    with jax.default_device(device), _outside_mesh():
        created = create()
        # JAX moves an array that is not committed to wherever the next call runs.
        return jax.device_put(created, device) if is_concrete(created) else created


def _outside_mesh() -> AbstractContextManager[Any]:
    """Under the caller's mesh, arrays would be made on all its devices, and name it for good."""
    try:
        return jax.set_mesh(None)
    except ValueError:  # JAX refuses this under a trace, where no array is made yet.
        return nullcontext()


def home_of(state: Any) -> Sharding | None:
    """The sharding of a state that is tied to its devices; None if it is free to move or traced."""
    leaf = state.cursor.size
    return leaf.sharding if is_on_devices(leaf) and leaf.committed else None


def placement_of(state: Any) -> tuple[Any, Any]:
    """The `device` and `sharding` that make a new state live where `state` does."""
    home = home_of(state)
    is_on_one = state.sharding is None and home is not None and home.num_devices == 1
    return next(iter(home.device_set)) if home and is_on_one else None, state.sharding


def brought_to[T](home: Sharding, inputs: T) -> T:
    """`inputs`, with each array that lives on other devices copied to all of `home`'s."""
    devices = home.device_set

    def is_away(leaf: PyTree) -> bool:
        return is_on_devices(leaf) and leaf.sharding.device_set != devices

    # Arrays cannot be put on the devices of other processes.
    if not any(map(is_away, jax.tree.leaves(inputs))) or not home.is_fully_addressable:
        return inputs
    if isinstance(home, NamedSharding):
        home = home.update(spec=PartitionSpec())
    # JAX gathers a sharded array through the host.
    with allowing(jax.transfer_guard_device_to_host):
        return jax.tree.map(lambda x: jax.device_put(x, home) if is_away(x) else x, inputs)


def allowing(guard: Any) -> AbstractContextManager[Any]:
    """Lifts one of JAX's transfer guards if it is set. Doing so always would slow every call."""
    return guard("allow") if guard.value else nullcontext()


def is_on_devices(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
