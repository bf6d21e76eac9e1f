import dataclasses
import warnings

import gymnasium
import jax
import numpy as np
import pytest
from helpers import stack

import jaxreplay as jrp
from jaxreplay.gymnasium import Recorder

STEPS = 600


def play(name, policy=None, **options):
    """A single env's true steps, each with the observation that the next one starts at."""
    env = gymnasium.make(name, **options)
    env.action_space.seed(0)
    obs, _ = env.reset(seed=0)
    for t in range(STEPS):
        action = env.action_space.sample() if policy is None else policy(t)
        next_obs, reward, terminated, truncated, _ = env.step(action)
        following = env.reset()[0] if terminated or truncated else next_obs
        yield jrp.Step(obs, 0, reward, next_obs, terminated, truncated), following
        obs = following


def rightly(played):
    return [step for step, _ in played]


def with_reset_as_next_obs(played):
    return [dataclasses.replace(step, next_obs=following) for step, following in played]


def with_reset_after_termination(played):
    return [dataclasses.replace(s, next_obs=f) if s.terminated else s for s, f in played]


def with_fillers(played):
    steps = []
    for step, following in played:
        filler = jrp.Step(step.next_obs, 0, 0.0, following, False, False)
        steps += [step, filler] if step.terminated or step.truncated else [step]
    return steps[:STEPS]


def renormalized(played):
    return [
        dataclasses.replace(step, obs=step.obs / (1 + t), next_obs=step.next_obs / (1 + t))
        for t, (step, _) in enumerate(played)
    ]


def state_of(steps, **options):
    return jrp.extend(jrp.init(steps[0], STEPS, **options), stack(steps))


def kinds(state):
    return [finding.kind for finding in jrp.diagnose(state)]


@pytest.mark.parametrize(
    "store", [with_reset_as_next_obs, with_reset_after_termination, with_fillers]
)
@pytest.mark.parametrize("name", ["CartPole-v1", "FrozenLake-v1"])
@pytest.mark.slow
def test_a_reset_observation_among_the_steps_is_found(name, store):
    state = state_of(store(play(name, max_episode_steps=20)))
    (finding,) = jrp.diagnose(state)
    assert (finding.kind, state.unflagged_resets) == ("reset_observations", 0)
    assert finding.count >= 8
    last = jrp.get(state, finding.example)
    first = jrp.get(state, jrp.locate(state, int(finding.example.serial)))
    assert last.terminated or last.truncated
    assert (last.next_obs == first.obs).all()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("CartPole-v1", {}),
        ("FrozenLake-v1", {}),
        ("FrozenLake-v1", {"max_episode_steps": 2}),
        # It walks into a wall, or back and forth, and so always ends where it starts.
        ("FrozenLake-v1", {"is_slippery": False, "max_episode_steps": 10, "policy": lambda t: 0}),
        (
            "FrozenLake-v1",
            {"is_slippery": False, "max_episode_steps": 10, "policy": lambda t: 2 - t % 2 * 2},
        ),
    ],
)
def test_healthy_runs_give_no_finding(name, options):
    assert kinds(state_of(rightly(play(name, **options)))) == []


def test_an_env_that_goes_on_after_its_flags_gives_no_finding():
    walk = np.random.default_rng(0).normal(size=(STEPS + 1, 4)).cumsum(0).astype(np.float32)
    steps = [jrp.Step(walk[t], 0, 0.0, walk[t + 1], False, t % 20 == 19) for t in range(STEPS)]
    assert kinds(state_of(steps)) == []


def test_rollouts_that_end_while_the_env_goes_on_give_no_finding():
    steps = rightly(play("FrozenLake-v1"))
    flagged = [
        step.replace(truncated=t % 7 == 6 and not step.terminated) for t, step in enumerate(steps)
    ]
    assert kinds(state_of(flagged)) == []

    noise = np.random.default_rng(0).normal(size=(STEPS + 1, 4)).astype(np.float32)
    state = jrp.init(jrp.Step(noise[0], 0, 0.0, noise[0], False, False), STEPS)
    for t in range(STEPS):
        state = jrp.add(state, jrp.Step(noise[t], 0, 0.0, noise[t + 1], False, False))
        state = jrp.end_episode(state, t % 20 == 19)
    assert kinds(state) == []


def test_fillers_are_found_where_a_game_stands_still_at_its_end():
    seen = [[100 * game + min(t, 16) ** 2 % 97 for t in range(20)] for game in range(STEPS // 19)]
    obs = np.ravel(seen)
    steps = [jrp.Step(obs[t], 0, 0.0, obs[t + 1], t % 20 == 18, False) for t in range(STEPS)]
    assert kinds(state_of(steps)) == ["reset_observations"]


def test_a_buffer_waits_for_episode_ends_and_looks_at_every_env():
    t, env = np.arange(3000)[:, None], np.arange(16)
    obs, next_obs = (np.float32(k % 1000 + 1000 * (k // 1000 + 9 * env)) for k in (t, t + 1))
    next_obs[999::1000] = obs[::1000] = env - 99
    reward = np.where(env == 9, np.nan, 0 * obs)
    steps = jrp.Step(obs, 0 * obs, reward, next_obs, obs < -999, (t + 0 * env) % 1000 == 999)
    buffer = jrp.Buffer(jax.tree.map(lambda leaf: leaf[0, 0], steps), 16 * 400, num_envs=16)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for start in range(0, 3000, 10):
            buffer.extend(jax.tree.map(lambda leaf, start=start: leaf[start : start + 10], steps))
    assert [str(warning.message)[:10] for warning in caught] == ["reset_obse", "not_finite"]


def test_renormalized_observations_are_found_and_shuffled_steps_are_not():
    steps = renormalized(play("CartPole-v1"))
    (finding,) = jrp.diagnose(state_of(steps))
    assert (finding.kind, "renormalized" in finding.cause) == ("cut_episodes", True)
    assert finding.count > 0.9 * STEPS
    assert kinds(state_of([dataclasses.replace(step, truncated=True) for step in steps])) == []


def test_values_that_are_not_finite_are_counted_and_named():
    steps = rightly(play("CartPole-v1"))
    for t, value in {7: np.nan, 30: np.inf}.items():
        steps[t] = dataclasses.replace(steps[t], reward=value)
    (finding,) = jrp.diagnose(state_of(steps))
    assert (finding.kind, finding.count, finding.example.serial) == ("not_finite", 2, 8)
    assert "in step.reward." in finding.cause

    items = jrp.extend(jrp.init_items({"<b>": 0.0}, 4, num_envs=2), {"<b>": [[0, np.nan]]})
    assert "at step 1 of env 1: NaN or infinity in item['<b>']" in str(*jrp.diagnose(items))
    assert "infinity in item[&#x27;&lt;b&gt;" in items._repr_html_()


@pytest.mark.slow
def test_the_remedy_for_short_episodes_restores_the_capacity():
    steps = rightly(play("CartPole-v1", max_episode_steps=5))
    (finding,) = jrp.diagnose(short := state_of(steps, mean_episode_length=100))
    assert (finding.kind, "mean_episode_length=5," in finding.remedy) == ("short_episodes", True)
    assert f"{short.early_evictions / STEPS:.0%} fewer" in finding.cause
    declared = state_of(steps, mean_episode_length=5)
    assert (kinds(declared), jrp.size(declared)) == ([], STEPS)


def test_an_empty_buffer_gives_no_finding():
    assert kinds(jrp.init(rightly(play("CartPole-v1"))[0], STEPS)) == []


@pytest.mark.parametrize("at_once", [False, True])
def test_a_buffer_warns_once_and_loses_nothing(at_once):
    steps = with_reset_as_next_obs(play("CartPole-v1"))
    buffer = jrp.Buffer(steps[0], STEPS)
    with pytest.warns(jrp.DiagnosisWarning, match="final observation") as caught:  # noqa: PT031
        for step in [stack(steps)] * 4 if at_once else steps * 4:
            (buffer.extend if at_once else buffer.add)(step)
    assert [warning.filename for warning in caught] == [__file__]
    assert (len(buffer), kinds(buffer)) == (STEPS, ["reset_observations"])


def test_a_recorder_warns_too():
    env = gymnasium.wrappers.TransformReward(gymnasium.make("FrozenLake-v1"), lambda _: np.nan)
    env = Recorder(gymnasium.wrappers.Autoreset(env), 100)
    env.reset(seed=0)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(STEPS):
            env.step(1)
    assert [str(warning.message)[:15] for warning in caught] == ["not_finite, 100"]


@pytest.mark.slow
def test_a_sharded_buffer_gives_the_same_finding():
    steps = stack(with_reset_as_next_obs(play("CartPole-v1")))
    example = jax.tree.map(lambda leaf: leaf[0], steps)
    both = jax.tree.map(lambda leaf: leaf.reshape(2, -1, *leaf.shape[1:]).swapaxes(0, 1), steps)
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("data",)), jax.P("data"))
    state = jrp.extend(jrp.init(example, STEPS, num_envs=2, sharding=sharding), both)
    (finding,) = jrp.diagnose(state)
    assert finding.count == both.terminated[:-1].sum()
