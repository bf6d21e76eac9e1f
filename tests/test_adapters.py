import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, read_all

import jaxreplay as jrp
from jaxreplay import adapters

CAPACITY = 16


def test_gymnax_keeps_the_final_observation():
    env, params = pytest.importorskip("gymnax").make("CartPole-v1")
    params = params.replace(max_steps_in_episode=3)

    def act(carry, key):
        obs, env_state = carry
        result = env.step(key, env_state, 1, params)
        true_next_obs = env.step_env(key, env_state, 1, params)[0]
        return result[:2], (adapters.from_gymnax(obs, 1, result), true_next_obs)

    with jax.numpy_dtype_promotion("standard"):
        obs, env_state = env.reset(KEY, params)
        falling = obs, env_state.replace(theta=env_state.theta + 1)
        _, (steps, true_next_obs) = jax.lax.scan(act, falling, jax.random.split(KEY, 6))
    state = jrp.init(jrp.Step(obs, 0, 0.0, obs, False, False), CAPACITY)
    batch = read_all(jrp.extend(state, steps))
    np.testing.assert_allclose(batch.next_obs, true_next_obs, 1e-6)
    assert batch.terminated.tolist() == [1, 0, 0, 0, 0, 0]
    assert batch.truncated.tolist() == [0, 0, 0, 1, 0, 0]


def test_gymnax_before_version_one_is_refused():
    with pytest.raises(ValueError, match="gymnax>=1"):
        adapters.from_gymnax(0.0, 0, (0.0, None, 1.0, False, {}))


def test_dm_env():
    dm_env = pytest.importorskip("dm_env")
    timesteps = [
        dm_env.restart(10),
        dm_env.transition(np.array([1.0, 1.5]), 11, discount=0.25),
        dm_env.truncation(np.array([2.0, 2.5]), 12),
        dm_env.restart(20),
        dm_env.termination(np.array([3.0, 3.5]), 21),
        dm_env.restart(30),
    ]
    state = jrp.init(adapters.from_dm_env(timesteps[0], 0, timesteps[1])[0], CAPACITY)
    for action, (before, after) in enumerate(itertools.pairwise(timesteps)):
        step, mask = adapters.from_dm_env(before, action, after)
        state = jrp.add(state, step, mask=mask)
    batch = read_all(state)
    assert (batch.obs.tolist(), batch.next_obs.tolist()) == ([10, 11, 20], [11, 12, 21])
    assert (batch.action.tolist(), batch.reward[:, 1].tolist()) == ([0, 1, 3], [1.5, 2.5, 3.5])
    assert (batch.terminated.tolist(), batch.truncated.tolist()) == ([0, 0, 1], [0, 1, 0])
    assert batch.extras["discount"].tolist() == [0.25, 1, 0]


@pytest.mark.usefixtures("standard_promotion")
def test_jumanji_keeps_the_final_observation():
    wrappers = pytest.importorskip("jumanji.wrappers")
    bare = pytest.importorskip("jumanji.testing.fakes").FakeEnvironment(time_limit=2)
    env = wrappers.AutoResetWrapper(bare, next_obs_in_extras=True)
    action = bare.action_spec.generate_value()

    def act(carry, _):
        env_state, before = carry
        true_after = bare.step(env_state, action)[1]
        env_state, after = env.step(env_state, action)
        unwrapped = adapters.from_jumanji(before, action, true_after, autoreset=False)
        return (env_state, after), (adapters.from_jumanji(before, action, after), unwrapped)

    env_state, first = env.reset(KEY)
    _, (steps, unwrapped) = jax.lax.scan(act, (env_state, first), length=5)
    jax.tree.map(np.testing.assert_array_equal, steps, unwrapped)
    state = jrp.init(adapters.from_jumanji(first, action, first), CAPACITY)
    batch = read_all(jrp.extend(state, steps))
    assert batch.obs.tolist() == [0, 1, 0, 1, 0]
    assert batch.next_obs.tolist() == [1, 2, 1, 2, 1]
    assert batch.terminated.tolist() == [0, 1, 0, 1, 0]

    _, lossy = jax.eval_shape(wrappers.AutoResetWrapper(bare).step, env_state, action)
    with pytest.raises(ValueError, match="next_obs_in_extras=True"):
        adapters.from_jumanji(first, action, lossy)


def test_episode_goes_on_while_one_agent_does():
    types = pytest.importorskip("jumanji.types")
    after = types.TimeStep(
        step_type=jnp.int8([1, 2, 2]),
        reward=jnp.zeros((3, 2)),
        discount=jnp.float32([[0, 1], [0, 1], [0, 0]]),
        observation=jnp.zeros(3),
    )
    step = jax.jit(lambda t: adapters.from_jumanji(t, 0, t, autoreset=False))(after)
    assert (step.terminated.tolist(), step.truncated.tolist()) == ([0, 0, 1], [0, 1, 0])


@pytest.fixture(scope="module")
def brax_rollout():
    """Seven steps with a time limit of 3. Env 0 stands still, and env 1 crashes every 2 steps."""
    envs = pytest.importorskip("brax.envs")

    class Crashes(envs.Wrapper):
        def step(self, state, action):
            state = self.env.step(state, action)
            return state.replace(done=(state.obs[1] > 0.03).astype(jnp.float32))

    env = envs.training.wrap(Crashes(envs.get_environment("fast")), episode_length=3)
    action = jnp.array([[0.0], [1.0]])

    def act(before, t):
        after = env.step(before, action)
        return after, ((before.obs, action, after), jnp.full(2, t))

    def play(keys):
        return jax.lax.scan(act, env.reset(keys), jnp.arange(7))[1]

    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return jax.device_get(jax.jit(play)(jax.random.split(jax.random.PRNGKey(0))))


def brax_buffer():
    obs = np.zeros(2)
    return jrp.init(jrp.Step(obs, np.zeros(1), 0.0, obs, False, False, 0), CAPACITY, num_envs=2)


@pytest.mark.filterwarnings("ignore:JAXopt is no longer maintained")
@pytest.mark.parametrize("parts", [range(7), [slice(0, 2), slice(2, 4), slice(4, 6), 6]])
def test_brax_never_stores_a_reset_observation_as_a_successor(brax_rollout, parts):
    state = brax_buffer()
    for part in parts:
        arguments, t = jax.tree.map(lambda leaf, part=part: leaf[part], brax_rollout)
        write = adapters.extend_brax if isinstance(part, slice) else adapters.add_brax
        state = write(state, *arguments, extras=t, donate=True)
    assert state.unflagged_resets == 0

    # Its observations are all the same, so only the adapter can tell its episodes apart.
    still = read_all(state, env=0)
    assert still.extras.tolist() == [0, 1, 3, 4, 6]
    assert (still.truncated.tolist(), still.terminated.any()) == ([0, 1, 0, 1, 0], False)

    crashing = read_all(state, env=1)
    assert (crashing.terminated.tolist(), crashing.truncated.any()) == ([0, 1] * 3 + [0], False)
    np.testing.assert_array_equal(crashing.reward, brax_rollout[0][2].reward[:, 1])
    # Goals are successors, and only the reset observation has no speed.
    np.testing.assert_allclose(crashing.next_obs[:, 1], 0.02)


@pytest.mark.filterwarnings("ignore:JAXopt is no longer maintained")
def test_bad_brax_rollout_leaves_the_state_usable(brax_rollout):
    state = brax_buffer()
    with pytest.raises(ValueError, match=r"steps\.extras is missing"):
        adapters.extend_brax(state, *brax_rollout[0], donate=True)
    assert not state.is_donated
