import functools
import itertools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, read_all

import jaxreplay as jrp
from jaxreplay import adapters

CAPACITY = 16
pytestmark = pytest.mark.filterwarnings("ignore:JAXopt is no longer maintained")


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
@pytest.mark.slow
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


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("name", ["Tetris", "PacMan"])
@pytest.mark.slow
def test_a_jumanji_time_limit_that_the_agent_cannot_see_is_a_truncation(name):
    env = getattr(pytest.importorskip("jumanji.environments"), name)(time_limit=2)

    def act(carry, _, says_when):
        env_state, before = carry
        action = env.action_spec.generate_value()
        timed_out = env_state.step_count + 1 >= env.time_limit if says_when else None
        env_state, after = env.step(env_state, action)
        step = adapters.from_jumanji(before, action, after, autoreset=False, timed_out=timed_out)
        return (env_state, after), step

    first = jax.jit(env.reset)(jax.random.PRNGKey(0))
    with pytest.raises(ValueError, match="Pass timed_out="):
        jax.lax.scan(functools.partial(act, says_when=False), first, length=2)
    _, steps = jax.lax.scan(functools.partial(act, says_when=True), first, length=2)
    assert (steps.terminated.tolist(), steps.truncated.tolist()) == ([0, 0], [0, 1])
    assert steps.extras["discount"].tolist() == [1, 1]


def test_episode_goes_on_while_one_agent_does():
    after = pytest.importorskip("jumanji.types").TimeStep(
        step_type=jnp.int8([1, 2, 2]),
        reward=jnp.zeros((3, 2)),
        discount=jnp.float32([[0, 1], [0, 1], [0, 0]]),
        observation=jnp.zeros(3),
    )
    step = jax.jit(lambda t: adapters.from_jumanji(t, 0, t, autoreset=False))(after)
    assert step.terminated.tolist() == [[1, 0], [1, 0], [1, 1]]
    assert step.truncated.tolist() == [0, 1, 0]
    team = adapters.from_jumanji(after, 0, after.replace(reward=jnp.zeros(3)), autoreset=False)
    assert (team.terminated.tolist(), team.truncated.tolist()) == ([0, 0, 1], [0, 1, 0])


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


def test_bad_brax_rollout_leaves_the_state_usable(brax_rollout):
    state = brax_buffer()
    with pytest.raises(ValueError, match=r"steps\.extras is missing"):
        adapters.extend_brax(state, *brax_rollout[0], donate=True)
    assert not state.is_donated


def rollout_of(env, first, action, length):
    def act(before, _):
        after = env.step(before, action)
        return after, (before.obs, action, after)

    return jax.lax.scan(act, first, length=length)[1]


def stored_by_both(rollout, **options):
    """What each of two envs holds, which must be the same after `add_brax` and `extend_brax`."""
    obs, action = jax.tree.map(lambda leaf: leaf[0, 0], rollout[:2])
    empty = jrp.init(jrp.Step(obs, action, 0.0, obs, False, False), 32, num_envs=2)
    extended = jax.jit(functools.partial(adapters.extend_brax, **options))(empty, *rollout)
    added, _ = jax.lax.scan(lambda s, x: (adapters.add_brax(s, *x, **options), 0), empty, rollout)
    assert extended.unflagged_resets == added.unflagged_resets == 0
    held = [[read_all(state, env=env) for env in range(2)] for state in (extended, added)]
    jax.tree.map(np.testing.assert_array_equal, *held)
    return held[0]


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("full_reset", [False, True])
@pytest.mark.parametrize(("action_repeat", "episode_length"), [(1, 5), (2, 9)])
def test_mujoco_playground_time_outs_are_truncations(full_reset, action_repeat, episode_length):
    playground = pytest.importorskip("mujoco_playground")

    class Counts:
        """Terminates once it has counted up to the action."""

        def reset(self, _):
            zero = jnp.zeros(())
            return playground.State(zero, zero, zero, zero, {}, {})

        def step(self, state, action):
            count = state.data + 1 / action_repeat
            return state.replace(data=count, obs=count, done=jnp.float32(count >= action))

    env = playground.wrapper.wrap_for_brax_training(
        Counts(), episode_length, action_repeat, full_reset=full_reset
    )
    first = env.reset(jax.random.split(jax.random.PRNGKey(0)))
    rollout = rollout_of(env, first, jnp.array([99.0, 2.0]), 10)
    with pytest.raises(ValueError, match="Pass episode_length="):
        stored_by_both(rollout)

    endless, short = stored_by_both(rollout, episode_length=episode_length)
    assert endless.next_obs.tolist() == [1, 2, 3, 4] * 2
    assert (endless.truncated.tolist(), endless.terminated.any()) == ([0, 0, 0, 1] * 2, False)
    assert (short.terminated.tolist(), short.truncated.any()) == ([0, 1] * 5, False)

    # A termination on the limit's own step is kept if it shows, and is otherwise left out.
    rollout = rollout_of(env, first, jnp.array([5.0, 5.0]), 10)
    both, _ = stored_by_both(rollout, episode_length=episode_length)
    assert (both.terminated.sum(), both.truncated.sum()) == ((0, 2) if full_reset else (2, 0))


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize(("gymnax_limit", "brax_limit"), [(5, None), (5, 5), (99, 5)])
def test_gymnax_as_brax_keeps_its_truncated_steps(gymnax_limit, brax_limit):
    training = pytest.importorskip("brax.envs").training
    bare, params = pytest.importorskip("gymnax").make("CartPole-v1")
    params = params.replace(max_steps_in_episode=gymnax_limit)
    env = pytest.importorskip("gymnax.wrappers.brax").GymnaxToBraxWrapper(bare)
    env.reset = functools.partial(env.reset, params=params)
    env = training.wrap(env, brax_limit) if brax_limit else training.VmapWrapper(env)
    first = env.reset(jax.random.split(jax.random.PRNGKey(0)))
    action = jnp.array([0, 1])
    # scan needs the dtypes that brax's flags have after a step.
    stepped = jax.eval_shape(env.step, first, action)
    first = jax.tree.map(lambda x, to: jnp.asarray(x, to.dtype), first, stepped)
    rollout = rollout_of(env, first, action, 10)
    for held in stored_by_both(rollout):
        assert (held.truncated.tolist(), held.terminated.any()) == ([0, 0, 0, 0, 1] * 2, False)
        # Every push speeds the cart up, while a reset would stop it.
        assert (abs(held.next_obs[:, 1]) > abs(held.obs[:, 1]))[[4, 9]].all()


def test_a_step_that_terminates_and_times_out_is_a_termination():
    info = {"terminated": True, "truncated": True, "final_observation": 5.0}
    after = types.SimpleNamespace(obs=0.0, reward=1.0, done=True, info=info)
    state = jrp.init(jrp.Step(0.0, 0, 0.0, 0.0, False, False), CAPACITY)
    batch = read_all(adapters.add_brax(state, 4.0, 0, after))
    assert (batch.terminated.tolist(), batch.next_obs.tolist()) == ([True], [5])


@pytest.mark.parametrize(
    ("key", "remedy"),
    [("_env_params", "gymnax>=1"), ("AutoResetWrapper_done_count", "episode_length=")],
)
def test_a_wrapper_that_may_hide_time_outs_is_refused(key, remedy):
    after = types.SimpleNamespace(obs=0.0, reward=1.0, done=False, info={key: 0})
    with pytest.raises(ValueError, match=remedy):
        adapters.add_brax(brax_buffer(), 0.0, 0, after)
