"""The few numbers per transition that the diagnosis judges, worked out on the device."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import keystr

from jaxreplay._src.base.bits import as_bits, is_key
from jaxreplay._src.base.pytrees import PyTree, settings
from jaxreplay._src.episodes.reader import Reader
from jaxreplay._src.inputs.step import is_terminal
from jaxreplay._src.views.base import CustomBatch, View

Steps = dict[str, Any]
"""An array for each symptom, with an entry for each transition."""

_MANY_STEPS = 16


@settings
class ItemSymptoms(View[CustomBatch]):
    def read(self, reader: Reader) -> dict[str, Any]:
        return {"not_finite": _not_finite("item", reader.item())}


@settings
class StepSymptoms(View[CustomBatch]):
    def read(self, reader: Reader) -> dict[str, Any]:
        step, later = reader.step(), reader.later(_MANY_STEPS)
        return {
            "not_finite": _not_finite("step", step),
            "terminated": is_terminal(step),
            "is_last": reader.finished & (reader.steps_after == 0),
            "is_flagged": reader.is_flagged(),
            "elapsed": reader.elapsed,
            "obs_hash": _hash(step.obs),
            "next_obs_hash": _hash(step.next_obs),
            "change": _distance(step.obs, step.next_obs),
            "long_change": jnp.where(later.valid, _distance(step.obs, later.obs()), jnp.nan),
        }


def _not_finite(name: str, tree: PyTree) -> dict[str, Array]:
    return {
        name + keystr(path): ~jnp.isfinite(leaf).all()
        for path, leaf in jax.tree.leaves_with_path(tree)
        if jnp.issubdtype(leaf.dtype, jnp.inexact)
    }


def _distance(a: PyTree, b: PyTree) -> Array:
    total = jnp.float32(0)
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        if not is_key(x.dtype):
            total += jnp.abs(x.real.astype(jnp.float32) - y.real.astype(jnp.float32)).sum()
    return total


def _hash(obs: PyTree) -> Array:
    """32 bits that differ for nearly any two observations."""
    total = jnp.uint32(0)
    for leaf in jax.tree.leaves(obs):
        words = as_bits(leaf.real if jnp.iscomplexobj(leaf) else leaf).astype(jnp.uint32).ravel()
        # Salted by position, so that swapping two entries changes the sum.
        salt = _mix(jnp.arange(words.size, dtype=jnp.uint32))
        total = _mix(total) + _mix(words ^ salt).sum(dtype=jnp.uint32)
    return total


def _mix(words: Array) -> Array:
    """Spreads each bit over the whole word, as MurmurHash3's last stage does."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        words = (words ^ words >> shift) * jnp.uint32(factor)
    return words ^ words >> 16
