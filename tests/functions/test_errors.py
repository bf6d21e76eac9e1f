"""Bad input names its cause, and loses nothing."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, ONE_STEP, filled, scalar_step, stack

import jaxreplay as jrp
from jaxreplay import goals
from jaxreplay._src.inputs import casting

OBS = {"x": np.zeros(3, np.float32), "half": np.float16(0)}
EXAMPLE = jrp.Step(OBS, np.int32(0), 0.0, OBS, False, False)
GOOD = stack([EXAMPLE, EXAMPLE])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"obs": {**GOOD.obs, "x": np.zeros(3)}},
            r"step.obs\['x'\] must have shape \(2, 3\).*got \(3,\)",
        ),
        ({"reward": np.zeros((2, 1))}, r"step.reward must have shape \(2,\).*got \(2, 1\)"),
        ({"truncated": False}, r"step.truncated must have shape \(2,\)"),
        ({"obs": {"x": GOOD.obs["x"]}}, r"step.obs\['half'\] is missing"),
        ({"extras": np.zeros(2)}, "step.extras is unexpected"),
        ({"action": None}, "step.action is missing"),
        ({"action": ["left", "right"]}, "step.action must be a number"),
        ({"action": [[1], [1, 2]]}, "step.action must be a rectangular array"),
        ({"action": [0.5, 1]}, "step.action is stored as int32.*float64"),
        ({"action": jnp.ones(2)}, "step.action is stored as int32.*float32"),
        ({"action": [0, 2**31]}, "step.action is stored as int32.*2147483648"),
        ({"action": np.uint32([0, 2**31])}, "step.action is stored as int32.*2147483648"),
        ({"reward": [0, 1e300]}, r"step.reward is stored as float32.*1e\+300"),
        ({"reward": [0, 1j]}, "step.reward is stored as float32.*complex"),
        ({"obs": {**GOOD.obs, "half": [0.1, 0]}}, r"step.obs\['half'\] is stored as float16"),
        ({"terminated": [0, 0.5]}, "step.terminated.*0.5. Use 0 or 1"),
        ({"terminated": [0, np.nan]}, "step.terminated.*nan. Use 0 or 1"),
    ],
)
def test_a_bad_step_leaves_a_donated_state_usable(change, message):
    state = jrp.init(EXAMPLE, 4, num_envs=2)
    with pytest.raises((TypeError, ValueError), match=message):
        jrp.add(state, dataclasses.replace(GOOD, **change), donate=True)
    assert jrp.size(jrp.add(state, GOOD, donate=True)) == 2


@pytest.mark.parametrize(
    ("stored", "given"),
    [("int32", "float32"), ("uint8", "int32"), ("bfloat16", "float32"), ("float32", "int32")],
)
def test_a_traced_dtype_that_may_not_fit_raises(stored, given):
    state = jrp.init(scalar_step(jnp.zeros((), stored)), 4)
    with pytest.raises(TypeError, match=f"step.obs is stored as {stored}.*{given}"):
        jax.jit(jrp.add)(state, scalar_step(jnp.zeros((), given)))


def test_a_traced_python_int_may_not_fit_a_narrow_leaf():
    state = jrp.init(scalar_step(np.uint8(0)), 4)
    with pytest.raises(TypeError, match=r"step\.obs is stored as uint8"):
        jax.lax.fori_loop(254, 258, lambda i, state: jrp.add(state, scalar_step(i)), state)


def relabel(state, batch):
    hindsight = jrp.Hindsight(
        lambda *_: 0.0,
        achieved_goal=lambda obs: obs,
        desired_goal=lambda obs: obs,
        with_goal=lambda obs, goal: goal,
    )
    return jrp.relabel(state, KEY, batch, hindsight)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: jrp.init(EXAMPLE, 0), "capacity must be at least 1"),
        (lambda _: jrp.init(EXAMPLE, 1e6), "capacity must be an int"),
        (lambda _: jrp.init(EXAMPLE, 2**40), "capacity must be at most"),
        (lambda _: jrp.init(EXAMPLE, 4, num_envs=0), "num_envs must be at least 1"),
        (lambda _: jrp.init(EXAMPLE, 4, mean_episode_length=0), "mean_episode_length must be"),
        (lambda _: jrp.init(GOOD, 4, num_envs=2), "example.truncated must be a scalar"),
        (lambda _: jrp.init(vars(EXAMPLE), 4), "example must be of type Step"),
        (lambda _: jrp.init(scalar_step(0, 0.5), 4), "example.obs and example.next_obs"),
        (lambda _: jrp.Transitions(0), "n_steps must be at least 1"),
        (lambda _: jrp.Transitions(3), "pass gamma"),
        (lambda _: jrp.Transitions(gamma=1.1), "gamma must be between 0 and 1"),
        (lambda _: jrp.Transitions(gamma=jnp.zeros(2)), "gamma must be a scalar"),
        (lambda _: jax.jit(jrp.Transitions)(1), "n_steps fixes array shapes"),
        (lambda _: jrp.Hindsight(max, probability=-0.1), "probability must be between 0 and 1"),
        (lambda _: jrp.Hindsight(max, probability=np.nan), "probability must be between 0 and 1"),
        (lambda _: jrp.Transitions(frame_stack=0), "frame_stack must be at least 1"),
        (lambda _: jrp.Transitions(padding="reflect"), "padding must be one of"),
        (lambda _: jrp.Transitions(3, 0.5, horizon=4), "horizon must be between 1 and n_steps=3"),
        (lambda _: jrp.Transitions(3, 0.5, horizon=1.5), "horizon must hold integers"),
        (lambda _: goals.Offset(-1), "k must be at least 0"),
        (lambda _: goals.Geometric(0.5, tail="cut"), "tail must be one of"),
        (lambda _: goals.Mix([]), "one above 0"),
        (lambda _: goals.Mix([(-1, goals.Final()), (2, goals.Final())]), "weights >= 0"),
        (lambda _: goals.Mix([goals.Final()]), r"list of \(weight, strategy\)"),
        (lambda _: goals.DistanceReward(-1), "threshold must be at least 0"),
        (lambda s: jrp.resize(s, 0), "capacity must be at least 1"),
        (lambda s: jrp.sample(s, KEY, 2, replace=False), "needs 2.*1 of the 1 held"),
        (lambda s: jrp.sample(s, KEY, 2, jrp.Transitions(2, 1, complete=True)), "0 of the 1 held"),
        (lambda s: jrp.returns_to_go(s, jrp.locate(s, 0), 2), "gamma must be between"),
        (
            lambda s: jrp.sample_goals(s, KEY, jrp.locate(s, [0]), goals.Offset([1, 2])),
            r"strategy.k must be a scalar or have the batch's shape \(1,\)",
        ),
        (lambda _: jrp.Hindsight(None), "reward_fn must be a function"),
        (lambda _: jrp.Hindsight(max, strategy=jrp.goals.Future), "got the class Future"),
        (lambda s: jrp.add(scalar_step(), s), "state must be of type State"),
        (lambda s: jrp.add(s, scalar_step(), mask=[True]), r"mask must have shape \(\)"),
        (lambda s: jrp.end_episode(s, 2), "mask.*Use 0 or 1"),
        (lambda s: jrp.extend(s, scalar_step()), r"\[time\].*Use add"),
        (lambda s: jrp.size(stack([s, s])), r"stack of \(2,\) buffers"),
        (lambda s: jrp.sample(s, KEY, 0), "batch_size must be at least 1"),
        (lambda s: jrp.sample(s, 0, 4), "key must be one PRNG key"),
        (lambda s: jrp.sample(s, jax.random.split(KEY), 4), "key must be one PRNG key"),
        (lambda s: jrp.sample(s, KEY, 4, jrp.Transitions), "got the class Transitions"),
        (lambda s: jrp.sample(s, KEY, 2, jrp.sample(s, KEY, 2, ONE_STEP).view), "scalar settings"),
        (lambda s: jrp.sample(s, KEY, np.array([2, 3])), "batch_size must be an int"),
        (lambda s: jrp.get(s, 0), "index must be of type Index.*locate"),
        (lambda s: jrp.get(s, jrp.Index([0], [1], [0])), "three arrays of one shape"),
        (lambda s: jrp.locate(s, 0.5), "position must hold integers"),
        (lambda s: relabel(s, {}), "batch must be of type Batch"),
        (
            lambda s: relabel(s, dataclasses.replace(jrp.sample(s, KEY, 2), obs=jnp.zeros(2))),
            "batch.obs differs.*transformed",
        ),
        (
            lambda s: jrp.relabel(s, KEY, jrp.sample(s, KEY, 2), jrp.Hindsight(max)),
            r"looks for obs\['achieved_goal'\]",
        ),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(filled([scalar_step()], 4))


def test_a_buffer_beyond_the_memory_is_refused_at_once():
    cameras = [jax.ShapeDtypeStruct((8400, 8400), np.uint8)] * 3
    example = jrp.Step(cameras, 0, 0.0, cameras, False, False)
    with pytest.raises(MemoryError, match=r"needs 423,360\.\d GB.*has.*mean_episode_length"):
        jrp.init(example, 10**6)
    with pytest.raises(MemoryError, match="capacity of 100,000,000"):
        jrp.resize(jrp.init_items(np.zeros(10**6), 1), 10**8)
    assert jax.eval_shape(lambda: jrp.init(example, 10**6)).nbytes > 4e14


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("stored", ["bool", "uint8", "int32", "float16", "float32"])
@pytest.mark.parametrize("any_number", [False, True])
def test_the_quick_cast_gives_what_the_careful_one_does(stored, any_number, monkeypatch):
    numbers = [True, 0, 1, -7, 2**24, 2**24 + 1, 2**31, 2**63 - 1, -(2**63), 2**70]
    numbers += [0.1, 1e39, np.inf, np.nan]
    values = [*numbers, *(np.array([x]) for x in numbers), np.float16(1), np.int8(-128), np.True_]
    quick = [casting.cast_quickly(x, np.dtype(stored), any_number=any_number) for x in values]
    monkeypatch.setattr(casting, "cast_quickly", lambda *_, **__: None)
    assert stored == "uint8" or any(array is not None for array in quick)
    for value, array in zip(values, quick, strict=True):
        if array is not None:
            given = casting.as_array("x", value)
            careful = casting.cast("x", given, np.dtype(stored), any_number=any_number)
            np.testing.assert_array_equal(array, careful, strict=True)
