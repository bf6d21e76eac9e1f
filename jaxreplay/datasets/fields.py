"""The named arrays of a dataset or an episode, checked. Those in a file stay there."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.episodes.casting import as_array
from jaxreplay.pytrees import PyTree

_SYNONYMS = {
    "observations": ("observation", "obs"),
    "actions": ("action",),
    "rewards": ("reward",),
    "next_observations": ("next_observation", "next_obs"),
    "terminals": ("terminal", "terminations", "terminated"),
    "timeouts": ("timeout", "truncations", "truncated"),
}


class Fields:
    """Looks keys up in `source`, and checks that they have a row for each action."""

    def __init__(self, source: Mapping[str, Any], name: str) -> None:
        self._source, self._name = source, name
        self._found: dict[str, PyTree] = {}
        self.rows = self.length("actions")

    def __contains__(self, key: str) -> bool:
        return self._spelling(key) in self._source

    def name(self, key: str) -> str:
        return f"{self._name}[{self._spelling(key)!r}]"

    def length(self, key: str) -> int:
        return _length(self.name(key), self._arrays(key))

    def tree(self, key: str, rows: int | None = None) -> PyTree:
        """An array, or a dict or tuple of them."""
        tree, rows = self._arrays(key), self.rows if rows is None else rows
        if (length := _length(self.name(key), tree)) != rows:
            raise ValueError(
                f"{self.name(key)} has {length:,} rows, but {self.name('actions')} has "
                f"{self.rows:,}, which calls for {rows:,}. Check that they were saved together."
            )
        return tree

    def column(self, key: str) -> np.ndarray:
        """One array in memory, with shape `[rows, 1]` read as `[rows]`."""
        values = self.tree(key)
        if isinstance(values, dict | tuple):
            raise TypeError(f"{self.name(key)} must be one array, got a {type(values).__name__}.")
        values = np.asarray(values[:])
        return values[:, 0] if values.shape[1:] == (1,) else values

    def flags(self, key: str, *, or_last: bool = False) -> np.ndarray:
        """With `or_last`, a single value stands for the last row's flag."""
        if or_last and getattr(value := self._arrays(key), "shape", None) == ():
            values = np.append(np.zeros(self.rows - 1, bool), value)
        else:
            values = self.column(key)
        if values.ndim != 1:
            raise ValueError(
                f"{self.name(key)} must have one flag a row, got shape {values.shape}. "
                "Put the rows of several envs one after another."
            )
        if (wrong := np.flatnonzero((values != 0) & (values != 1))).size:
            raise ValueError(
                f"{self.name(key)} must be 0 or 1, got {values[wrong[0]]} in row {wrong[0]}."
            )
        return values.astype(bool)

    def next_observations(self) -> PyTree:
        return self.tree("next_observations") if "next_observations" in self else None

    def _arrays(self, key: str) -> PyTree:
        if key in self._found:
            return self._found[key]
        if (value := _look_up(self._source, self._spelling(key))) is None:
            raise ValueError(
                f"{self._name} has no key {key!r}, only {list(self._source)}. Add or rename it, "
                "or use the importer for this format."
            )
        return self._found.setdefault(key, _as_arrays(self.name(key), value))

    def _spelling(self, key: str) -> str:
        if key not in _SYNONYMS:
            return key
        present = [name for name in (key, *_SYNONYMS[key]) if name in self._source]
        if len(present) > 1:
            raise ValueError(f"{self._name} has the keys {present}, which mean the same. Keep one.")
        return present[0] if present else key


def extra_keys(extras: Iterable[str]) -> tuple[str, ...]:
    return (extras,) if isinstance(extras, str) else tuple(extras)


def _look_up(source: Any, key: str) -> Any:
    """Finds `"infos/qpos"` as one key, or as a path through nested mappings."""
    if not isinstance(source, Mapping):
        return None
    if key in source:
        return source[key]
    head, _, rest = key.partition("/")
    return _look_up(source.get(head), rest) if rest else None


def _as_arrays(name: str, value: Any) -> PyTree:
    if isinstance(value, Mapping):
        return {key: _as_arrays(f"{name}[{key!r}]", part) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(_as_arrays(f"{name}[{i}]", part) for i, part in enumerate(value))
    if not isinstance(getattr(value, "dtype", None), np.dtype):
        return np.asarray(as_array(name, value))
    if value.dtype.kind not in "biuf" and not jnp.issubdtype(value.dtype, jnp.number):
        raise TypeError(f"{name} must hold numbers, got {value.dtype}. Convert it or leave it out.")
    return np.asarray(value) if isinstance(value, jax.Array) else value


def _length(name: str, tree: PyTree) -> int:
    shapes = [leaf.shape for leaf in jax.tree.leaves(tree)]
    if not all(shapes) or len({shape[0] for shape in shapes}) != 1:
        raise ValueError(
            f"{name} must be an array or list with a row for each step, or a dict or tuple of "
            f"equally long ones, got shapes {shapes!s:.80}."
        )
    return shapes[0][0]
