"""OGBench's files, and the dicts that its loader makes of them."""

import os
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np

from jaxreplay.arguments import check_type
from jaxreplay.datasets.fields import Fields, extra_keys
from jaxreplay.datasets.filling import fill
from jaxreplay.datasets.jumps import refuse_jumps
from jaxreplay.datasets.rows import Rows, report_skipped
from jaxreplay.episodes.state import State
from jaxreplay.npz import open_npz
from jaxreplay.step import Step


def from_ogbench(
    data: Mapping[str, Any] | str | os.PathLike[str],
    *,
    extras: Iterable[str] = (),
    spare_capacity: int = 0,
    **options: Any,
) -> State:
    """Imports an OGBench dataset. The other arguments are described in `jaxreplay.datasets`.

    Its `terminals` mark where a trajectory stops, so they become truncations. Only a single-task
    dataset has rewards and terminations (`masks == 0`); without them, rewards are zero.

    Args:
        data: An npz file, or a regular or compact dict from `ogbench.make_env_and_datasets`.
    """
    with _open(data) as source:
        fields = Fields(source, "data")
        rows = _rows(fields, extra_keys(extras))
        # A marked row is meant as a final observation. An unmarked last one is a loss.
        report_skipped(np.flatnonzero(rows.skipped & ~fields.flags("terminals")).tolist())
        return fill(rows.episode_lengths, rows.transitions(), spare_capacity, **options)


def _open(data: Any) -> Any:
    if isinstance(data, str | os.PathLike):
        return open_npz(data)
    check_type("data", data, Mapping, "Pass a dict of arrays, or an npz file's path.")
    return nullcontext(data)


def _rows(fields: Fields, extras: tuple[str, ...]) -> Rows:
    if "timeouts" in fields:
        raise ValueError(
            f"{fields.name('timeouts')} is no key of OGBench, whose 'terminals' are not "
            "terminations. Use from_d4rl."
        )
    if "rewards" in fields and "masks" not in fields:
        raise ValueError(
            f"{fields.name('rewards')} comes without 'masks', unlike in OGBench. Use from_d4rl if "
            "'terminals' marks terminations, or else add 'masks' of ones."
        )
    is_last = ~fields.flags("valids") if "valids" in fields else fields.flags("terminals")
    is_last[-1:] = True
    no_successor = is_last & ("next_observations" not in fields)
    bootstraps = fields.flags("masks") if "masks" in fields else np.ones(fields.rows, bool)
    terminated = ~bootstraps & ~no_successor
    steps = Step(
        obs=fields.tree("observations"),
        action=fields.tree("actions"),
        reward=fields.column("rewards") if "rewards" in fields else np.zeros(fields.rows, "f"),
        next_obs=fields.next_observations(),
        terminated=terminated,
        truncated=is_last & ~terminated,
        extras={key: fields.tree(key) for key in extras} or None,
    )
    refuse_jumps(fields, steps, "Set 'terminals' on each trajectory's last row.")
    return Rows.of(steps, no_successor)
