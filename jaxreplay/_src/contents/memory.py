"""Refuses a state that cannot fit, before filling it takes the machine down."""

import os
from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay._src.base.pytrees import is_concrete
from jaxreplay._src.episodes.state import State


def check_fits(planned: State, beside: State | None = None) -> None:
    """Raises `MemoryError` if the abstract state `planned` exceeds the memory that it would go to.

    Args:
        beside: A state on the same devices, which stays in memory meanwhile.
    """
    probe = jnp.zeros(1) if beside is None else beside.cursor.size
    # Under `jit` or `eval_shape` nothing is allocated, and the device is not yet chosen.
    if not isinstance(probe, jax.Array) or not is_concrete(probe):
        return
    devices: Any = list((planned.sharding or probe.sharding).addressable_devices)
    needed = (planned.nbytes + (0 if beside is None else beside.nbytes)) // planned.shards.count
    if devices[0].platform == "cpu":
        needed *= len(devices)  # They all share the host's memory.
    if (limit := _memory_of(devices[0])) and needed > limit:
        raise MemoryError(
            f"A capacity of {planned.capacity:,} needs {needed / 1e9:,.1f} GB, but {devices[0]} "
            f"has {limit / 1e9:,.1f} GB. Lower the capacity, or store less per step: images as "
            "uint8, single frames in place of stacks, and with mean_episode_length one observation "
            "in place of two. Or use more memory, with device= or sharding=. Or keep images "
            "compressed or on disk, with the offload= of a Buffer or of Buffer.load."
        )


def _memory_of(device: Any) -> int | None:
    if device.platform == "cpu" and os.name == "posix":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return (device.memory_stats() or {}).get("bytes_limit")
