"""OGBench's files, and the dicts that its loader makes of them."""

from collections.abc import Iterable, Sequence
from typing import Unpack

import numpy as np

from jaxreplay._src.base.pytrees import PyTree
from jaxreplay._src.datasets.filling import StateOptions, fill_rows
from jaxreplay._src.datasets.jumps import jumps_and_repeats, refuse_jumps
from jaxreplay._src.datasets.keys import Fields, check_row_shapes, extra_keys
from jaxreplay._src.datasets.markers import marked_rows, refuse_other_ends
from jaxreplay._src.datasets.resets import Part, without_reset_observations
from jaxreplay._src.datasets.rows import Rows
from jaxreplay._src.datasets.sources import Source, open_sources
from jaxreplay._src.datasets.terminations import terminations_by_key
from jaxreplay._src.episodes.state import State
from jaxreplay._src.files.npz import open_npz
from jaxreplay._src.inputs.step import Step


def from_ogbench(
    data: Source | Sequence[Source],
    *,
    extras: Iterable[str] = (),
    trust_final_observations: bool = False,
    **options: Unpack[StateOptions],
) -> State:
    """Imports an OGBench dataset.

    Its `terminals` mark where a trajectory stops, so they become truncations. Only a single-task
    dataset has rewards and terminations (`masks == 0`); without them, rewards are zero.

    Args:
        data: An npz file, or a regular or compact dict from `ogbench.make_env_and_datasets`, or a
            list of these.
        extras: Further keys to keep, such as `"qpos"`. They become a dict in `Step.extras`.
        trust_final_observations: Keeps an episode's final observation even if the next episode
            starts with it, which otherwise is taken as a sign that it came from a reset.
        **options: `spare_capacity`, the number of online transitions that fit before an imported
            one is evicted (0 by default); and `num_envs`, `priority`, `mean_episode_length`,
            `sharding` and `device`, as for `jaxreplay.init`. Each env gets whole episodes.

    Returns:
        A state that holds the trajectories, each of them closed.

    Examples:
        >>> import jaxreplay as jrp
        >>> data = {"observations": [0, 1, 2], "actions": [1, 0, 0], "terminals": [0, 0, 1]}
        >>> int(jrp.size(from_ogbench(data)))
        2
    """
    keys, shapes = extra_keys(extras), dict[str, PyTree]()
    with open_sources(data, open_npz) as sources:
        parts = {i: _part(fields, keys) for i, fields in sources.items()}
        for i, fields in sources.items():
            check_row_shapes(fields, parts[i].rows.steps, shapes)
        rows = without_reset_observations("data", parts, trust=trust_final_observations)
        return fill_rows(rows, options, any(fields.from_file for fields in sources.values()))


def _part(fields: Fields, extras: tuple[str, ...]) -> Part:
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
    # A compact dict keeps each final observation in a row of its own, where 'valids' is 0.
    terminals, is_compact = fields.flags("terminals"), "valids" in fields
    is_last = ~fields.flags("valids") if is_compact else terminals.copy()
    is_last[-1:] = True
    next_obs = None if is_compact else fields.next_observations()
    lacks_next_obs = is_last & (next_obs is None)
    bootstraps = fields.flags("masks") if "masks" in fields else np.ones(fields.num_rows, bool)
    terminated = ~bootstraps & ~lacks_next_obs
    for key, flags in terminations_by_key(fields, ("termination", "terminateds")).items():
        if (rows := np.flatnonzero(flags == bootstraps)).size:
            raise ValueError(
                f"{fields.name(key)} and 'masks' disagree on whether row {rows[0]} terminates. "
                "In OGBench, 'masks' is 0 at terminations and 1 elsewhere: use that key alone."
            )
    marked, ends = marked_rows(fields, np.zeros_like(terminals)), terminals | is_last | terminated
    refuse_other_ends(fields, marked, ends, "set 'terminals' there")
    steps = Step(
        obs=fields.tree("observations"),
        action=fields.tree("actions"),
        reward=fields.rewards(default=0),
        next_obs=next_obs,
        terminated=terminated,
        truncated=is_last & ~terminated,
        extras={key: fields.tree(key) for key in extras} or None,
    )
    jumps, repeats = jumps_and_repeats(fields, steps)
    refuse_jumps(fields, jumps, "Set 'terminals' on each trajectory's last row.")
    part_rows = Rows.of(steps, lacks_next_obs, observation_only=terminals)
    # A trajectory goes on after a success, so only its last row can precede a reset.
    return Part(part_rows, repeats, terminated & terminals, steps.truncated & terminals)
