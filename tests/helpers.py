import collections
import functools
import itertools
import random

import jax
import numpy as np
from model import ListBuffer

import jaxreplay as jrp

KEY = jax.random.key(0)
ONE_STEP = jrp.Transitions(gamma=0.5)


def scalar_step(obs=0, next_obs=None, reward=0.0, terminated=False, truncated=False):
    next_obs = obs + 1 if next_obs is None else next_obs
    return jrp.Step(obs, 0, reward, next_obs, terminated, truncated)


def stack(trees):
    return jax.tree.map(lambda *leaves: np.array(leaves), *trees)


def filled(steps, capacity, **options):
    """By single adds, since `extend` compiles anew for each length."""
    return functools.reduce(jrp.add, steps, jrp.init(steps[0], capacity, **options))


def read_all(state, view=ONE_STEP, env=0):
    """Every transition that `env` holds, oldest first."""
    batch = jrp.get(state, jrp.locate(state, np.arange(state.capacity), env), view)
    return jax.tree.map(lambda leaf: np.asarray(leaf)[np.asarray(batch.valid)], batch)


def rows(batch):
    """The rows of a batch with one axis, as batches of Python values."""
    leaves, treedef = jax.tree.flatten(batch)
    return [treedef.unflatten(row) for row in zip(*(x.tolist() for x in leaves), strict=True)]


def distinct_rows(batch):
    """Each different row and its count. Far quicker than `rows` where draws repeat."""
    flat = np.hstack([x.reshape(len(x), -1) for x in jax.tree.leaves(batch)], dtype=float)
    _, first, counts = np.unique(flat, axis=0, return_index=True, return_counts=True)
    return zip(rows(jax.tree.map(lambda x: x[first], batch)), counts.tolist(), strict=True)


def name_of(index):
    """The (env, t) of the list model."""
    return index.env, index.serial - 1


def all_indices(state, repeats=1):
    env, position = np.divmod(np.arange(state.capacity), state.capacity // state.num_envs)
    return jrp.locate(state, np.tile(position, repeats), np.tile(env, repeats))


def eligible(model, view):
    if isinstance(view, jrp.Sequences):
        return model.starts(view.length, view.boundary, view.stride, view.frame_stack)
    if isinstance(view, jrp.Episodes):
        return model.whole_episodes()
    return model.eligible(view.frame_stack, (view.horizon or view.n_steps) if view.complete else 1)


def assert_row(row, expected):
    assert {field: getattr(row, field) for field in expected} == expected


def assert_drawn_with(chances, drawn):
    """Only possible outcomes, each within five standard deviations of its expected count."""
    counts = collections.Counter(drawn)
    assert set(counts) <= set(chances)
    for outcome, chance in chances.items():
        expected = chance * counts.total()
        slack = 5 * np.sqrt(expected * (1 - chance)) + 3 * (chance < 1)
        assert abs(counts[outcome] - expected) <= slack, (outcome, counts)


def assert_uniform(outcomes, drawn):
    outcomes, drawn = list(outcomes), list(drawn)
    assert set(drawn) == set(outcomes)
    assert_drawn_with(dict.fromkeys(outcomes, 1 / len(outcomes)), drawn)


def random_steps(seed, end_rate, agents=None):
    """One env's steps: a walk over four goals, with every kind of ending."""
    rng, ids = random.Random(seed), itertools.count(1 + 10_000 * (seed % 1000))

    def observe(goal):
        return {"id": next(ids), "achieved_goal": rng.randrange(4), "desired_goal": goal}

    obs = observe(0)
    while True:
        ending = rng.choice(["T", "t", "Tt", "unflagged"]) if rng.random() < end_rate else ""
        next_obs = observe(obs["desired_goal"])
        step = {
            "obs": obs,
            "action": rng.randrange(1, 4),
            "reward": float(rng.randrange(-8, 8)),
            "next_obs": next_obs,
            "terminated": ending in ("T", "Tt"),
            "truncated": ending in ("t", "Tt"),
            "extras": {"coin": rng.random() < 0.5},
        }
        if agents:
            # Unless the episode terminates, any but one of them may.
            survivor = rng.randrange(agents)
            step["reward"] = [float(rng.randrange(-8, 8)) for _ in range(agents)]
            step["terminated"] = [
                step["terminated"] or (i != survivor and rng.random() < 0.4) for i in range(agents)
            ]
        yield step
        obs = observe(rng.randrange(4)) if ending else dict(next_obs)


def as_step(step):
    return jrp.Step(**{k: np.array(v) if isinstance(v, list) else v for k, v in step.items()})


def random_history(
    seed,
    capacity,
    envs,
    mean_episode_length=None,
    writes=25,
    lengths=(1, 1, 3),
    agents=None,
    errors=None,
    **options,
):
    """Applies the same random writes to a state and a list model, and yields both after each.

    A state sent in replaces the current one. With `errors`, each step brings one of them.
    """
    rng = random.Random(seed)
    sources = [
        random_steps(seed * 10 + env, rng.choice([0.1, 0.3, 1]), agents) for env in range(envs)
    ]
    garbage = random_steps(999, 0.5, agents)
    model = ListBuffer(capacity, envs, mean_episode_length)
    options |= {"num_envs": envs, "mean_episode_length": mean_episode_length}
    state = jrp.init(as_step(next(garbage)), capacity, **options)
    for _ in range(writes):
        if rng.random() < 0.15:
            mask = [rng.random() < 0.5 for _ in range(envs)]
            state = jrp.end_episode(state, mask)
            for env in np.flatnonzero(mask):
                model.end_episode(env)
        else:
            rate, length = rng.choice([0.4, 0.8, 1]), rng.choice(lengths)
            mask = np.array([[rng.random() < rate for _ in range(envs)] for _ in range(length)])
            block = [
                [next(sources[e] if m else garbage) for e, m in enumerate(row)] for row in mask
            ]
            own = errors and np.reshape(rng.choices(errors, k=mask.size), mask.shape)
            for t, env in zip(*np.nonzero(mask), strict=True):
                model.add(env, block[t][env], errors and own[t, env])
            steps = [stack([as_step(step) for step in row]) for row in block]
            if length == 1:
                state = jrp.add(state, steps[0], mask=mask[0], errors=errors and own[0])
            else:
                state = jrp.extend(state, stack(steps), mask=mask, errors=own)
        state = (yield state, model) or state
