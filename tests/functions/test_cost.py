"""Nothing that runs each step costs in proportion to capacity, judged by the compiled program."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from helpers import KEY
from jax import lax

import jaxreplay as jrp

OBS = {"achieved_goal": jnp.zeros(3), "desired_goal": jnp.zeros(3), "x": jnp.zeros(4, jnp.bfloat16)}
EXAMPLE = jrp.Step(OBS, jnp.zeros(2), 0.0, OBS, False, False, extras=0.0)
HINDSIGHT = jrp.Hindsight(lambda a, g, _: (a == g).all(), lambda a, g, _: (a == g).all())


def abstract_state(envs, **options):
    return jax.eval_shape(lambda: jrp.init(EXAMPLE, 2**23, num_envs=envs, **options))


def with_axes(tree, *axes):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((*axes, *x.shape), x.dtype), tree)


def steps_like(state, *axes):
    return with_axes(state.schema.example, *axes, *state.schema.axes.values())


def assert_in_place(function, state, *arguments, **options):
    compiled = jax.jit(function, donate_argnums=0, compiler_options=options)
    memory = compiled.lower(state, *arguments).compile().memory_analysis()
    assert memory.alias_size_in_bytes >= state.nbytes
    assert memory.temp_size_in_bytes < state.nbytes / 200


def read(state, key):
    return jrp.sample(state, key, 32, jrp.Transitions(gamma=0.5))


def add_then_sample(state, step):
    state = jrp.add(state, step, mask=step.reward > 0)
    batch = jrp.sample(state, KEY, 32, jrp.Transitions(3, 0.5))
    return state, jrp.relabel(state, KEY, batch, HINDSIGHT)


def sample_act_add(state, step):
    learned = sum(leaf.astype(float).sum() for leaf in jax.tree.leaves(read(state, KEY)))
    return jrp.add(state, step, mask=step.reward < learned), None


def sample_then_add(state, step):
    return jrp.end_episode(jrp.add(state, step), step.reward > 0), read(state, KEY)


def sample_inside_then_add(state, step):
    return jrp.add(state, step), jrp.sample(state, KEY, 4, jrp.Sequences(4, "inside"))


def sample_add_update(state, step):
    batch = read(state, KEY)
    return jrp.update_priorities(jrp.add(state, step), batch.index, batch.reward), batch


def add_sample_update(state, step):
    state = jrp.add(state, step)
    batch = read(state, KEY)
    return jrp.update_priorities(state, batch.index, batch.reward), batch


def sample_update_act_add(state, step):
    batch = jrp.sample(state, KEY, (), jrp.Sequences(4, "cross"))
    learned = sum(leaf.astype(float).sum() for leaf in jax.tree.leaves(batch))
    state = jrp.update_priorities(state, batch.index, learned)
    state = jrp.update_extras(state, batch.index, learned)
    return jrp.add(state, step, mask=step.reward < learned), None


def add_sample_write_back(state, step):
    state = jrp.add(state, step)
    batch = jrp.sample(state, KEY, 4, jrp.Sequences(4, "inside"), prioritized=False)
    return jrp.update_extras(
        state, batch.step_index, batch.extras + batch.obs["desired_goal"][..., 0]
    ), batch


def add_twice(state, step):
    return jrp.add(jrp.add(state, step), step), None


def add_inside_cond(state, step):
    state = lax.cond(step.reward.sum() > 0, jrp.add, lambda state, _: state, state, step)
    return state, read(state, KEY)


def sample_inside_cond(state, step):
    state = jrp.add(state, step)
    skipped = jax.tree.map(jnp.zeros_like, jax.eval_shape(read, state, KEY))
    return state, lax.cond(jrp.can_sample(state, 99), lambda: read(state, KEY), lambda: skipped)


PRIORITY = {"priority": jrp.Priority()}
TIGHT = {"mean_episode_length": 50}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "envs", "options"),
    [
        (add_then_sample, None, {}),
        (sample_act_add, None, {}),
        (sample_act_add, 512, TIGHT),
        (add_inside_cond, None, PRIORITY),
        (sample_inside_cond, 8, TIGHT),
        (add_sample_update, None, PRIORITY),
        (add_sample_update, 512, PRIORITY),
        (sample_update_act_add, 8, PRIORITY),
        (add_sample_write_back, None, {}),
        (add_twice, 8, TIGHT),
        (add_twice, 8, {"priority": jrp.Priority(view=jrp.Episodes(3))}),
    ],
)
def test_a_scan_copies_no_storage(body, envs, options):
    state = abstract_state(envs, **options)
    assert_in_place(functools.partial(lax.scan, body), state, steps_like(state, 5))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "envs"), [(add_sample_update, None), (sample_act_add, 8), (sample_inside_cond, None)]
)
def test_a_vmapped_scan_copies_no_storage(body, envs):
    state = abstract_state(envs, **PRIORITY, **TIGHT)
    scan = jax.vmap(functools.partial(lax.scan, body))
    assert_in_place(scan, with_axes(state, 2), steps_like(state, 2, 5))


@pytest.mark.parametrize(
    ("body", "settings"),
    [
        (sample_then_add, {}),
        pytest.param(sample_inside_then_add, {}, marks=pytest.mark.slow),
        pytest.param(sample_add_update, PRIORITY, marks=pytest.mark.slow),
    ],
)
def test_sampling_before_an_unrelated_add_copies_no_storage(body, settings):
    # By default, older XLA copies any array that is read and then written independently.
    options = {"xla_cpu_copy_insertion_use_region_analysis": True}
    state = abstract_state(8, **settings)
    assert_in_place(
        functools.partial(lax.scan, body),
        state,
        steps_like(state, 5),
        **options if jax.__version_info__ < (0, 12) else {},
    )


@pytest.mark.parametrize(("time", "envs"), [(1, 8), (2, None), (100, 8)])
def test_extend_copies_no_storage(time, envs):
    state = abstract_state(envs, **PRIORITY, **TIGHT)
    assert_in_place(jrp.extend, state, steps_like(state, time))


@pytest.mark.parametrize("time", [1, 4])
def test_images_are_written_straight_from_their_arrays(time):
    image = jnp.zeros((84, 84, 3), jnp.uint8)
    example = jrp.Step(image, 0, 0.0, image, False, False)
    state = jax.eval_shape(lambda: jrp.init(example, 1000, num_envs=8))
    compiled = jax.jit(jrp.extend, donate_argnums=0).lower(state, steps_like(state, time)).compile()
    assert not re.findall(r"= u8\S+ copy\(", compiled.as_text())


def test_a_donated_add_keeps_its_addresses():
    def addresses(state):
        return [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(state) if leaf.size > 99]

    state = jrp.add(jrp.init(EXAMPLE, 1000), EXAMPLE)
    jrp.sample(state, KEY, 4)
    repr(state)
    before = addresses(state)
    assert addresses(jrp.add(state, EXAMPLE, donate=True)) == before


def test_the_gpu_program_has_no_callback_loop_copy_or_prefetch():
    state = abstract_state(8)
    traced = jax.jit(add_then_sample).trace(state, steps_like(state))
    cpu, gpu = (traced.lower(lowering_platforms=(name,)).as_text() for name in ("cpu", "cuda"))
    assert not re.search("custom_call|stablehlo.while", gpu)
    # Only calls and writes have results of the storage's size.
    large = re.findall(r"= (\S+)[ (].*(?:->|:) tensor<\d{7,}[^<]*$", gpu, re.MULTILINE)
    assert set(large) <= {"call"}
    assert gpu.count("stablehlo.gather") < cpu.count("stablehlo.gather")


def test_the_test_that_vectorizes_a_read_stays_in_the_reads_kernel():
    """In a kernel of its own, its multiplications would be carried out."""
    obs = jnp.zeros(29)
    state = jax.eval_shape(lambda: jrp.init(jrp.Step(obs, 0, 0.0, obs, False, False), 10**5))

    def draws(state, keys):
        return jax.lax.map(lambda key: jrp.sample(state, key, 50).obs, keys)

    text = jax.jit(draws).lower(state, jax.random.split(KEY)).compile().as_text()
    (kernel,) = (part for part in text.split("\n\n") if re.search(r",29\]\S* multiply\(", part))
    assert " gather(" in kernel


@pytest.mark.skipif(jax.__version_info__ < (0, 12, 2), reason="needs XLA's small calls")
@pytest.mark.parametrize("obs", [jnp.zeros(17), jnp.zeros(376), jnp.zeros((84, 84), jnp.uint8)])
def test_a_small_add_is_planned_in_one_kernel_on_a_cpu_alone(obs):
    example = jrp.Step(obs, 0, 0.0, obs, False, False)
    state = jax.eval_shape(lambda: jrp.init(example, 10**4, num_envs=64))
    traced = jax.jit(jrp.add).trace(state, steps_like(state))
    cpu, gpu = (traced.lower(lowering_platforms=(name,)) for name in ("cpu", "cuda"))
    assert "xla_cpu_small_call" not in gpu.as_text()
    if jax.default_backend() == "cpu":
        text = cpu.compile().as_text()
        assert len(re.findall(r" call\(.*xla_cpu_small_call", text)) == 1
        # XLA splits the kernel again if it holds a call to YNNPACK.
        assert "__ynn_fusion" not in text
