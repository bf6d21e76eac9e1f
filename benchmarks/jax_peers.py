"""flashbax and brax. Each function gives the buffers of a library that can do a workload."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec
from timing import (
    Buffer,
    Contender,
    compiled_loop,
    filled,
    from_python,
    host_keys,
    host_steps,
    over_all_devices,
    size_of,
    some_errors,
)
from workloads import BETA, STEP_FIELDS, Fields, Workload

import jaxreplay as jrp


def flashbax_contenders(work: Workload) -> Iterator[tuple[str, Contender]]:
    shards = jax.device_count() if work.interface == "sharded" else 1
    share = {name: getattr(work, name) // shards for name in ("envs", "capacity", "batch_size")}
    for name, buffer in flashbax_buffers(dataclasses.replace(work, **share)):
        buffer = _on_each_device(buffer) if work.interface == "sharded" else buffer
        yield name, (_called if work.interface == "python" else compiled_loop)(work, buffer)


def brax_contenders(work: Workload) -> Iterator[tuple[str, Contender]]:
    """Its queue stores one dtype, and shifts all of it for each insert once it is full."""
    is_plain = work.view == Workload().view and not (work.prioritized or work.hindsight)
    if work.interface != "scan" or not is_plain or work.goals or work.has_pixels:
        return
    from brax.training.replay_buffers import UniformSamplingQueue

    queue = UniformSamplingQueue(work.capacity, work.example(), work.batch_size)
    buffer = Buffer(
        queue.init(jax.random.key(0)),
        lambda state, steps: queue.insert_internal(state, _as_items(steps)),
        lambda state, key: queue.sample_internal(state.replace(key=key))[1],
        used=work.used,
    )
    yield "brax", compiled_loop(work, buffer)


def flashbax_buffers(work: Workload) -> Iterator[tuple[str, Buffer]]:
    view = work.view
    if work.hindsight or work.goals:
        return
    if isinstance(view, jrp.Sequences):
        successors = "next_obs" in work.fields
        yield from _trajectories(work, view.length, view.stride, successors=successors)
    elif view.frame_stack:
        read = functools.partial(_frame_stacks, view)
        yield from _trajectories(work, view.frame_stack + view.n_steps, 1, read, successors=False)
    elif view.n_steps > 1:
        yield from _trajectories(work, view.n_steps, read=functools.partial(_n_steps, view))
    else:
        for suffix, items in _variants(
            work, "item", work.capacity, 1, work.batch_size, add_batches=True
        ):
            yield f"flashbax items{suffix}", _buffer(work, items, work.example(), _as_items)
        if not work.prioritized:
            # This is its flat buffer, which loses the last observation of a truncated episode.
            for _, pairs in _trajectories(work, 2, read=_pairs, successors=False):
                yield "flashbax flat", pairs


def _variants(work: Workload, kind: str, *sizes: int, **options: Any) -> Iterator[tuple[str, Any]]:
    import flashbax

    if not work.prioritized:
        yield "", getattr(flashbax, f"make_{kind}_buffer")(*sizes, **options)
        return
    for device in ("cpu", "gpu"):
        # `device` picks an algorithm, but flashbax allows only that of a device at hand.
        modules = flashbax.prioritised_item_buffer, flashbax.prioritised_trajectory_buffer
        with (
            mock.patch.object(modules[0], "validate_device"),
            mock.patch.object(modules[1], "validate_device"),
        ):
            make = getattr(flashbax, f"make_prioritised_{kind}_buffer")
            buffer = make(*sizes, **options, priority_exponent=work.alpha, device=device)
        yield f" ({device})", buffer


def _trajectories(
    work: Workload, length: int, period: int = 1, read: Any = None, successors: bool = True
) -> Iterator[tuple[str, Buffer]]:
    def stored(steps: jrp.Step) -> jrp.Step:
        return steps if successors else dataclasses.replace(steps, next_obs=None)

    def by_env(steps: jrp.Step) -> jrp.Step:
        return jax.tree.map(lambda x: x.swapaxes(0, 1), stored(steps))

    sizes, slots = (work.envs, work.batch_size, length, period, length), work.capacity // work.envs
    for suffix, buffer in _variants(work, "trajectory", *sizes, max_length_time_axis=slots):
        yield (
            f"flashbax trajectories{suffix}",
            _buffer(work, buffer, stored(work.example()), by_env, read),
        )


def _buffer(
    work: Workload, theirs: Any, example: jrp.Step, arrange: Any, read: Any = None
) -> Buffer:
    def sample(state: Any, key: Array) -> Any:
        batch = theirs.sample(state, key)
        steps = Fields(*(getattr(batch.experience, name) for name in STEP_FIELDS))
        return batch.replace(experience=read(steps) if read else steps)

    def update(state: Any, batch: Any, errors: Array) -> Any:
        return theirs.set_priorities(state, batch.indices, errors)

    def used(batch: Any) -> Any:
        if not work.prioritized:
            return work.used(batch.experience)
        weight = (batch.probabilities.min() / batch.probabilities) ** BETA
        return work.used(batch.experience._replace(weight=weight))

    return Buffer(
        jax.jit(theirs.init)(example),
        lambda state, steps: theirs.add(state, arrange(steps)),
        sample,
        update if hasattr(theirs, "set_priorities") else None,
        used,
    )


def _as_items(steps: jrp.Step) -> jrp.Step:
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), steps)


def _at(window: Any, t: Any) -> Any:
    return jax.tree.map(lambda x: x[:, t], window)


def _pairs(window: Fields) -> Fields:
    return _at(window, 0)._replace(next_obs=_at(window.obs, 1))


def _n_steps(view: jrp.Transitions, window: Fields) -> Fields:
    ends = window.terminated | window.truncated
    counts = jnp.cumsum(ends, 1) - ends == 0
    steps = counts.sum(1)
    last = jax.tree.map(lambda x: x[jnp.arange(len(x)), steps - 1], window)
    return last._replace(
        obs=window.obs[:, 0],
        action=window.action[:, 0],
        reward=(counts * window.reward * view.gamma ** jnp.arange(ends.shape[1])).sum(1),
        discount=view.gamma**steps * ~last.terminated,
    )


def _frame_stacks(view: jrp.Transitions, window: Fields) -> Fields:
    """Like the flat buffer, this has no last observation of a truncated episode."""
    now = view.frame_stack - 1
    ended = (window.terminated | window.truncated).at[:, now:].set(False)
    earlier_episode = jnp.cumsum(ended[:, ::-1], axis=1)[:, ::-1] > 0
    if view.padding == "zeros":
        frames = jnp.where(
            jnp.expand_dims(earlier_episode, range(2, window.obs.ndim)), 0, window.obs
        )
    else:
        times = jnp.maximum(jnp.arange(ended.shape[1]), earlier_episode.sum(1, keepdims=True))
        frames = window.obs[jnp.arange(len(times))[:, None], times]
    step = _n_steps(view, _at(window, slice(now, -1)))
    return step._replace(obs=frames[:, : now + 1], next_obs=frames[:, view.n_steps :])


def _on_each_device(buffer: Buffer) -> Buffer:
    sharding = over_all_devices()
    split = sharding.spec
    mapped = functools.partial(jax.shard_map, mesh=sharding.mesh, out_specs=split, check_vma=False)

    def sample(states: Any, key: Array) -> Any:
        key = jax.random.fold_in(key, jax.lax.axis_index("data"))
        return buffer.sample(jax.tree.map(lambda x: x[0], states), key)

    def add(states: Any, steps: jrp.Step) -> Any:
        state = buffer.add(jax.tree.map(lambda x: x[0], states), steps)
        return jax.tree.map(lambda x: x[None], state)

    states = jax.tree.map(lambda x: jnp.stack([x] * sharding.num_devices), buffer.state)
    return Buffer(
        jax.device_put(states, sharding),
        mapped(add, in_specs=(split, PartitionSpec(None, "data"))),
        mapped(sample, in_specs=(split, PartitionSpec())),
        used=buffer.used,
    )


def _called(work: Workload, buffer: Buffer) -> Contender:
    state, keys, errors = filled(work, buffer.state, buffer.add), host_keys(), some_errors(work)
    steps = [jax.tree.map(lambda x: x[None], step) for step in host_steps(work)]
    add, sample = jax.jit(buffer.add, donate_argnums=0), jax.jit(buffer.sample)
    update = buffer.update and jax.jit(buffer.update, donate_argnums=0)

    def cycle(t: int) -> None:
        nonlocal state
        state = add(state, steps[t % len(steps)])
        batch = sample(state, keys[t % len(keys)])
        if update:
            state = update(state, batch, errors[t % len(errors)])
        jax.tree.leaves(batch)[0].block_until_ready()

    return from_python(cycle, size_of(state) / 1e6)
