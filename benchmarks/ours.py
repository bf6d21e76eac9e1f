"""jaxreplay's side of each cell."""

from typing import Any

from goal_draws import with_goals
from jax import Array
from timing import (
    Buffer,
    Contender,
    compiled_loop,
    filled,
    from_python,
    host_keys,
    host_steps,
    over_all_devices,
    some_errors,
)
from workloads import BETA, GAMMA, THRESHOLD, Workload

import jaxreplay as jrp

HINDSIGHT = jrp.Hindsight(jrp.goals.DistanceReward(THRESHOLD))


def draw_options(work: Workload) -> dict[str, Any]:
    return {"beta": BETA, "hindsight": HINDSIGHT if work.hindsight else None}


def buffer_for(work: Workload) -> Buffer:
    options: dict[str, Any] = {
        "num_envs": work.envs,
        "priority": jrp.Priority(work.alpha, view=work.view) if work.prioritized else None,
        "sharding": over_all_devices() if work.interface == "sharded" else None,
    }
    if work.has_pixels:
        options["mean_episode_length"] = work.episode_length

    def sample(state: jrp.State, key: Array) -> Any:
        if work.goals:
            return with_goals(work, state, key)
        batch = jrp.sample(state, key, work.batch_size, work.view, **draw_options(work))
        if work.returns:
            return batch, jrp.returns_to_go(state, batch.index, GAMMA)
        return batch

    def update(state: jrp.State, batch: jrp.Batch, errors: Array) -> jrp.State:
        return jrp.update_priorities(state, batch.index, errors, donate=True)

    def used(batch: Any) -> Any:
        if work.whole_batch or work.goals:
            return batch
        return (work.used(batch[0]), batch[1]) if work.returns else work.used(batch)

    state = jrp.init(work.example(), work.capacity, **options)
    return Buffer(state, jrp.extend, sample, update if work.prioritized else None, used)


def jaxreplay(work: Workload) -> Contender:
    buffer = buffer_for(work)
    if work.interface != "python":
        return compiled_loop(work, buffer)
    state = filled(work, buffer.state, buffer.add)
    steps, keys, errors = host_steps(work), host_keys(), some_errors(work)

    def cycle(t: int) -> None:
        nonlocal state
        state = jrp.add(state, steps[t % len(steps)], donate=True)
        batch = buffer.sample(state, keys[t % len(keys)])
        if buffer.update:
            state = buffer.update(state, batch, errors[t % len(errors)])
        batch.obs.block_until_ready()

    return from_python(cycle, state.nbytes / 1e6)
