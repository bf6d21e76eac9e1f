"""Looks up and checks the arrays of one mapping, without loading large ones from their file."""

import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._src.base.arguments import scalar
from jaxreplay._src.base.pytrees import PyTree
from jaxreplay._src.inputs.casting import as_array
from jaxreplay._src.inputs.step import Step

_SYNONYMS = {
    "observations": ("observation", "obs"),
    "actions": ("action",),
    "rewards": ("reward",),
    "next_observations": ("next_observation", "next_obs"),
    "terminals": ("terminal", "terminations", "terminated"),
    "timeouts": ("timeout", "truncations", "truncated"),
}
_STEP_FIELDS = {"observations": "obs", "actions": "action", "rewards": "reward", "extras": "extras"}


class Fields:
    """The arrays of a dataset or an episode, by their D4RL key or a synonym of it.

    The number of actions is the number of rows, against which other arrays are checked.

    Args:
        source: The mapping or open file.
        name: What errors call `source`, such as `episodes[3]`.
        from_file: The caller passed a path, so reading may be slow enough for a progress bar.
        copy: Copies each array, for a source that may change or close before the state is filled.
    """

    def __init__(
        self, source: Mapping[str, Any], name: str, *, from_file: bool = False, copy: bool = False
    ) -> None:
        self._source, self.source_name = source, name
        self.from_file, self._copy = from_file, copy
        self._found: dict[str, PyTree] = {}
        self.num_rows = self.length("actions")

    def __contains__(self, key: str) -> bool:
        return self._spelling(key) in self._source

    def present(self, keys: Iterable[str]) -> list[str]:
        return [key for key in keys if key in self]

    def name(self, key: str) -> str:
        """What errors call the array, with the key spelled as the caller did."""
        return f"{self.source_name}[{self._spelling(key)!r}]"

    def length(self, key: str) -> int:
        return _length(self.name(key), self._arrays(key))

    def tree(self, key: str, rows: int | None = None) -> PyTree:
        """An array, or a dict or tuple of them, which must have `rows` rows or one per action."""
        tree, rows = self._arrays(key), self.num_rows if rows is None else rows
        if (length := _length(self.name(key), tree)) != rows:
            raise ValueError(
                f"{self.name(key)} has {length:,} rows, but {self.name('actions')} has "
                f"{self.num_rows:,}, which calls for {rows:,}. Check that they were saved together."
            )
        return tree

    def column(self, key: str) -> np.ndarray:
        """One array in memory, with shape `[rows, 1]` read as `[rows]`."""
        values = self.tree(key)
        if isinstance(values, dict | tuple):
            raise TypeError(f"{self.name(key)} must be one array, got a {type(values).__name__}.")
        return _column(values)

    def raw(self, key: str) -> np.ndarray:
        """Like `column`, but unchecked: it may have any length and dtype, or be a single value."""
        return _column(self._source[key])

    def flags(self, key: str, *, is_episode: bool = False) -> np.ndarray:
        """A bool per row. If the source `is_episode`, it may give only its last row's flag."""
        if is_episode and getattr(value := self._arrays(key), "shape", None) == ():
            values = np.append(np.zeros(self.num_rows - 1, bool), value)
        else:
            values = self.column(key)
        if values.ndim != 1:
            raise ValueError(
                f"{self.name(key)} must have one flag per row, got shape {values.shape}. "
                "If an axis counts envs, give from_d4rl or from_ogbench a list with a dict per "
                "env. If it counts agents, reduce it with all()."
            )
        if (wrong := np.flatnonzero((values != 0) & (values != 1))).size:
            raise ValueError(
                f"{self.name(key)} must be 0 or 1, got {values[wrong[0]]} in row {wrong[0]}."
            )
        return values.astype(bool)

    def next_observations(self) -> PyTree:
        return self.tree("next_observations") if "next_observations" in self else None

    @property
    def lacks_final_observations(self) -> bool:
        """Whether there is just one observation per action, so none for an episode's end."""
        return "next_observations" not in self and self.length("observations") == self.num_rows

    def rewards(self, default: float | None) -> np.ndarray:
        if "rewards" in self:
            return self.column("rewards")
        if default is None:
            raise self.missing_key_error(
                "rewards",
                "Rename the key that holds them. If there is none, use from_ogbench for OGBench's "
                "arrays, or else pass default_reward=0.",
            )
        return np.full(self.num_rows, scalar("default_reward", default), np.float32)

    def missing_key_error(self, key: str, remedy: str) -> ValueError:
        keys = textwrap.shorten(str(list(self._source)), 400)
        return ValueError(f"{self.source_name} has no key {key!r}, only {keys}. {remedy}")

    def _arrays(self, key: str) -> PyTree:
        if key in self._found:
            return self._found[key]
        if (value := _look_up(self._source, self._spelling(key))) is None:
            raise self.missing_key_error(
                key, "Add or rename it, or use the importer for this format."
            )
        arrays = _as_arrays(self.name(key), value)
        if self._copy:
            arrays = jax.tree.map(lambda leaf: np.asarray(leaf).copy(), arrays)
        return self._found.setdefault(key, arrays)

    def _spelling(self, key: str) -> str:
        if key not in _SYNONYMS:
            return key
        present = [name for name in (key, *_SYNONYMS[key]) if name in self._source]
        if len(present) > 1:
            raise ValueError(
                f"{self.source_name} has the keys {present}, which mean the same. Keep one."
            )
        return present[0] if present else key


def row_shapes(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: list(leaf.shape[1:]), tree)


def check_row_shapes(fields: Fields, steps: Step, expected: dict[str, PyTree]) -> None:
    """All parts go into one state, so they must match the first, whose shapes fill `expected`."""
    for key, field in _STEP_FIELDS.items():
        shapes = row_shapes(getattr(steps, field))
        if fields.num_rows and shapes != expected.setdefault(key, shapes):
            raise ValueError(
                f"{fields.name(key)} has rows of shape {shapes}, but earlier episodes have "
                f"{expected[key]}. They must be the same."
            )


def extra_keys(extras: Iterable[str]) -> tuple[str, ...]:
    return (extras,) if isinstance(extras, str) else tuple(extras)


def _column(value: Any) -> np.ndarray:
    values = np.asarray(value[:] if getattr(value, "shape", ()) else value)
    return values[:, 0] if values.shape[1:] == (1,) else values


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
