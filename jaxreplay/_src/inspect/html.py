"""The forms of a state and of a batch in a notebook."""

import html
import math
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr, tree_leaves_with_path

from jaxreplay._src.base.pytrees import PyTree, is_concrete
from jaxreplay._src.episodes.state import State
from jaxreplay._src.inspect.diagnosis import diagnose_newest
from jaxreplay._src.inspect.facts import (
    ANOMALIES,
    Counts,
    counts_of,
    settings_of,
    span,
    stored_fields,
)
from jaxreplay._src.views.base import Batch

_MAX_BARS = 128
_MAX_SUMMARIZED_SIZE = 2**24


def state_html(state: State, title: str = "State") -> str:
    counts, settings = counts_of(state), settings_of(state)
    facts = ", ".join(f"{name} {value}" for name, value in settings.items() if value is not None)
    if isinstance(counts, str):
        remedy = " Use the state that the donating call returned." if counts == "donated" else ""
        return _page(title, f"{counts}; {facts}.{remedy}", _leaf_table(state, copies=1))
    totals = {name: span(values) for name, values in counts.totals.items()}
    held = f"{totals['size']} item(s)"
    if not state.holds_items:
        held = f"{totals['size']} transition(s) in {totals['episodes']} episode(s)"
    stack = f"a stack of {state.stack_shape}, each with " if state.stack_shape else ""
    anomalies = [
        (name, totals[name], meaning if counts.totals[name].any() else "")
        for name, meaning in ANOMALIES.items()
        if name in totals
    ]
    offloaded = f", and {_size(state.offload.nbytes)} offloaded" if state.offload else ""
    return _page(
        title,
        f"{stack}{held}; {facts}; {_size(state.nbytes)}{offloaded}",
        _fill_bars(counts, state.capacity_per_env),
        _leaf_table(state, copies=math.prod(state.stack_shape)),
        _table(["Anomaly", "Count", "What it usually means"], anomalies) if anomalies else "",
        _findings_table(state),
    )


def _findings_table(state: State) -> str:
    if state.stack_shape or not (findings := diagnose_newest(state)):
        return ""
    rows = [
        (finding.kind, f"{finding.count:,}", finding.cause, finding.remedy) for finding in findings
    ]
    return _table(["Finding in the newest steps", "Count", "Likely cause", "Remedy"], rows)


def batch_html(batch: Batch) -> str:
    fields = {name: tree for name, tree in vars(batch).items() if name != "view"}
    own_first = sorted(fields, key=lambda name: name in Batch.__dataclass_fields__)
    rows = [
        (path, _type(leaf), _values(leaf))
        for path, leaf in _leaves({name: fields[name] for name in own_first})
    ]
    facts = f"rows of shape {np.shape(batch.valid)}, read by {type(batch.view).__name__}"
    return _page(type(batch).__name__, facts, _table(["Field", "Type", "Values"], rows))


def _leaves(fields: dict[str, PyTree]) -> Iterator[tuple[str, Any]]:
    for name, tree in fields.items():
        yield from ((name + keystr(path), leaf) for path, leaf in tree_leaves_with_path(tree))


def _leaf_table(state: State, copies: int) -> str:
    envs, rows = copies * (state.num_envs or 1), []
    # The leaves of an observation come first, so their numbers are those of their rows.
    offloaded = state.offload.leaves if state.offload else {}
    for name, tree in stored_fields(state).items():
        count = envs * (state.observations_per_env if name == "obs" else state.capacity_per_env)
        rows += [
            (path, _type(leaf), count * leaf.size * leaf.dtype.itemsize)
            for path, leaf in _leaves({name: tree})
        ]
    if isinstance(jax.tree.leaves(state)[0], jax.Array | np.ndarray):
        in_state = sum(size for i, (*_, size) in enumerate(rows) if i not in offloaded)
        rows.append(("bookkeeping", "", state.nbytes - in_state))
    cells = [
        (path, kind, "offloaded" if i in offloaded else _size(size))
        for i, (path, kind, size) in enumerate(rows)
    ]
    return _table(["Leaf", "Type", "Memory"], cells)


def _fill_bars(counts: Counts, capacity: int) -> str:
    """A bar for each env, or with very many for each group of them."""
    fill = counts.fill.ravel()
    groups = np.array_split(fill, min(len(fill), _MAX_BARS))
    bars = "".join(
        f'<div title="{span(group)} of {capacity}" style="flex:1;background:linear-gradient(to top,'
        f'#1f77b4 {100 * group.mean() / capacity:.1f}%,#8883 0)"></div>'
        for group in groups
    )
    width = min(24 * len(groups), 512)
    return (
        f'<div style="display:flex;gap:1px;height:32px;max-width:{width}px">{bars}</div>'
        f"<small>Fill of each env: {span(fill)} of {capacity}</small>"
    )


def _type(leaf: Any) -> str:
    return f"{leaf.dtype}{list(leaf.shape)}" if hasattr(leaf, "dtype") else type(leaf).__name__


def _values(leaf: Any) -> str:
    if isinstance(leaf, jax.Array) and (
        not is_concrete(leaf) or leaf.is_deleted() or not leaf.is_fully_addressable
    ):
        return ""
    if not isinstance(leaf, jax.Array | np.ndarray) or not 0 < leaf.size <= _MAX_SUMMARIZED_SIZE:
        return ""
    if leaf.dtype == bool:
        return f"{np.count_nonzero(np.asarray(leaf))} of {leaf.size} true"
    if not any(jnp.issubdtype(leaf.dtype, kind) for kind in (jnp.integer, jnp.floating)):
        return ""
    values = np.asarray(leaf).astype(float)
    finite = values[np.isfinite(values)]
    parts = (
        [f"{finite.min():g} to {finite.max():g}, mean {finite.mean():.3g}"] if finite.size else []
    )
    return "; ".join(
        parts + [f"{values.size - finite.size} not finite"] * (finite.size < values.size)
    )


def _size(count: float) -> str:
    power = min(int(math.log10(max(count, 1))) // 3, 4)
    return f"{round(count / 1000**power, 1):g} {['B', 'kB', 'MB', 'GB', 'TB'][power]}"


def _table(header: list[str], rows: Iterable[Iterable[str]]) -> str:
    def line(tag: str, cells: Iterable[str]) -> str:
        tagged = (f'<{tag} style="text-align:left">{html.escape(cell)}</{tag}>' for cell in cells)
        return f"<tr>{''.join(tagged)}</tr>"

    lines = line("th", header) + "".join(line("td", row) for row in rows)
    # Jupyter would otherwise typeset whatever lies between two dollar signs.
    return f'<table class="tex2jax_ignore mathjax_ignore">{lines}</table>'


def _page(title: str, facts: str, *parts: str) -> str:
    return f"<div><p><b>{html.escape(title)}</b>: {html.escape(facts)}</p>{''.join(parts)}</div>"
