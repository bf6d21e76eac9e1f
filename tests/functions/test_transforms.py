"""The same values eagerly and under each of JAX's transformations."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, random_steps, stack
from jax import lax

import jaxreplay as jrp

TIME, ENVS = 12, 3
SOURCES = [random_steps(env, 0.3) for env in range(ENVS)]
EXAMPLE = jrp.Step(**next(SOURCES[0]))
STEPS = stack([stack([jrp.Step(**next(source)) for source in SOURCES]) for _ in range(TIME)])
MASKS = np.random.default_rng(0).random((TIME, ENVS)) < 0.8
MASKS[0] = True
PRIORITY = jrp.Priority(alpha=1, epsilon=1)


def reached(achieved, goal, step):
    return achieved == goal


def cycle(state, inputs, gamma=0.5, probability=0.8):
    step, mask, key = inputs
    sample_key, goal_key = jax.random.split(key)
    state = jrp.end_episode(jrp.add(state, step, mask=mask), mask & (step.action == 1))
    batch = jrp.sample(state, sample_key, 8, jrp.Transitions(2, gamma), beta=0.0)
    state = jrp.update_priorities(state, batch.index, batch.reward)
    state = jrp.update_extras(state, batch.index, {"coin": batch.reward > 0})
    hindsight = jrp.Hindsight(reached, reached, probability=probability)
    return state, jrp.relabel(state, goal_key, batch, hindsight)


def pick(tree, *index):
    return jax.tree.map(lambda leaf: leaf[index], tree)


def python_loop(body, state, inputs):
    batches = []
    for t in range(TIME):
        state, batch = body(state, pick(inputs, t))
        batches.append(batch)
    return state, stack(batches)


def run(key, steps=STEPS, masks=MASKS, num_envs=ENVS, body=cycle, loop=lax.scan, **settings):
    state = jrp.init(EXAMPLE, 10, num_envs=num_envs, priority=PRIORITY, mean_episode_length=3)
    inputs = steps, masks, jax.random.split(key, TIME)
    return loop(functools.partial(body, **settings), state, inputs)


def assert_same(a, b):
    chex.assert_trees_all_equal_dtypes(a, b)
    chex.assert_trees_all_close(a, b, rtol=2e-7)  # XLA may round a probability either way.


@pytest.mark.slow
def test_jit_scan_and_cond_equal_eager(x64):
    def in_cond(state, inputs):
        skipped = jax.tree.map(jnp.zeros_like, jax.eval_shape(cycle, state, inputs)[1])
        return lax.cond(jrp.size(state) >= 0, cycle, lambda *_: (state, skipped), state, inputs)

    eager = run(KEY, loop=python_loop)
    assert eager[1].relabeled.any()
    assert_same(run(KEY, loop=python_loop, body=jax.jit(cycle, donate_argnums=0)), eager)
    assert_same(jax.jit(functools.partial(run, body=in_cond))(KEY), eager)


@pytest.mark.slow
def test_vmap_over_one_buffer_an_env():
    one_env = functools.partial(run, num_envs=None)
    keys = jax.random.split(KEY, ENVS)
    together = jax.vmap(one_env, in_axes=(0, 1, 1))(keys, STEPS, MASKS)
    for env in range(ENVS):
        alone = one_env(keys[env], *pick((STEPS, MASKS), slice(None), env), loop=python_loop)
        assert_same(pick(together, env), alone)


@pytest.mark.slow
def test_vmap_over_whole_runs_and_their_settings():
    def sweep(key, gamma, probability, **options):
        return run(key, gamma=gamma, probability=probability, **options)

    settings = jax.random.split(KEY), jnp.array([0.5, 0.25]), jnp.array([0.2, 0.9])
    together = jax.vmap(sweep)(*settings)
    for i in range(2):
        assert_same(pick(together, i), sweep(*pick(settings, i), loop=python_loop))


@pytest.mark.slow
def test_legacy_and_other_keys():
    state, _ = run(KEY, loop=python_loop)
    assert_same(run(jax.random.PRNGKey(0), loop=python_loop), run(KEY, loop=python_loop))
    a, b = (jrp.sample(state, jax.random.key(seed, impl="rbg"), 20) for seed in (0, 1))
    assert (a.obs["id"] != b.obs["id"]).any()


@pytest.mark.slow
def test_types_are_stable_as_a_carry(x64):
    def types(tree):
        return jax.tree.map(jax.typeof, tree)

    empty = jrp.init(EXAMPLE, 10, num_envs=ENVS, priority=PRIORITY)
    state, relabeled = cycle(empty, (pick(STEPS, 0), MASKS[0], KEY))
    assert types(state) == types(empty) == types(jrp.extend(empty, STEPS))
    assert types(relabeled) == types(jrp.sample(state, KEY, 8, jrp.Transitions(2, 0.5)))
    assert not any(leaf.weak_type for leaf in jax.tree.leaves((state, relabeled)))


def test_equal_settings_and_new_values_never_retrace():
    def everything(key, gamma):
        state, _ = run(key, loop=python_loop, gamma=gamma, probability=gamma)
        jrp.get(jrp.extend(state, STEPS), jrp.locate(state, 0), jrp.Transitions(gamma=gamma))
        jrp.can_sample(state, int(jrp.size(state)))

    everything(KEY, 0.5)
    with jax.no_tracing():
        for gamma in (0.9, 1, np.float32(0.1)):
            everything(KEY, gamma)


@pytest.mark.usefixtures("standard_promotion")
def test_a_loss_may_sample_inside_grad():
    state = jrp.extend(jrp.init(EXAMPLE, 30, num_envs=ENVS), STEPS)
    batch = jrp.sample(state, KEY, 8)
    gradient = jax.grad(lambda w: (w * jrp.sample(state, KEY, 8).reward).sum())(1.0)
    assert gradient == batch.reward.sum()


def test_no_gradient_passes_through_the_buffer():
    def read_back(x):
        step = jrp.Step(x, x, x, x + 1, False, False, x)
        state = jrp.add(jrp.init(step, 4, priority=jrp.Priority(x, x)), step)
        index = jrp.locate(state, 0)
        state = jrp.update_priorities(jrp.update_extras(state, index, x), index, x)
        batch = jrp.sample(state, KEY, ())
        return batch.obs, batch.action, batch.reward, batch.next_obs, batch.extras, batch.weight

    assert jax.jit(jax.jacfwd(read_back))(0.5) == (0,) * 6


def test_a_guarded_draw_from_a_closed_over_empty_buffer():
    state = jrp.init(EXAMPLE, 10)
    reward = lax.cond(
        jrp.can_sample(state), lambda: jrp.sample(state, KEY, ()).reward, lambda: -1.0
    )
    assert reward == -1


@pytest.mark.slow
def test_without_jit_for_debugging():
    def plain_cycle():
        return jrp.sample(jrp.add(jrp.init(EXAMPLE, 10), pick(STEPS, 0, 0)), KEY, ())

    with jax.disable_jit():
        stepped = plain_cycle()
    assert_same(stepped, plain_cycle())
