import copy
import dataclasses
import functools
import importlib.util
import re
import runpy
import sys

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from helpers import KEY, ONE_STEP, read_all

import jaxreplay as jrp
from jaxreplay.gymnasium import Recorder

CAPACITY = 32
FIELDS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")


class Counter(gymnasium.Env):
    """Keeps its own log. Its episodes terminate and truncate by turns."""

    observation_space = spaces.Box(0, 1e6, (1,), np.float64)
    action_space = spaces.Discrete(3)

    def __init__(self, length=3, stride=1):
        self.length, self.stride, self.episodes, self.count, self.log = length, stride, 0, 0, []

    def observe(self):
        self.count += self.stride
        self.obs = np.array([float(self.count)])
        return self.obs.copy()

    def reset(self, *, seed=None, options=None):
        if self.log and not self.log[-1]["terminated"]:
            self.log[-1]["truncated"] = True
        self.episodes, self.t = self.episodes + 1, 0
        return self.observe(), {}

    def step(self, action):
        obs, self.t = self.obs, self.t + 1
        ended, reward = self.t == self.length, self.count / 2
        flags = ended and self.episodes % 2 == 1, ended and self.episodes % 2 == 0
        next_obs = self.observe()
        values = obs, copy.deepcopy(action), reward, self.obs, *flags
        self.log.append(dict(zip(FIELDS, values, strict=True)))
        return next_obs, reward, *flags, {}


def counters(mode=AutoresetMode.NEXT_STEP, kind=SyncVectorEnv, stride=1, **options):
    envs = [functools.partial(Counter, length, stride) for length in (2, 3)]
    return kind(envs, autoreset_mode=mode, **options)


def play(env, steps):
    for _ in range(steps):
        result = env.step(env.action_space.sample())
    return result


def assert_holds(state, log, env=0, view=ONE_STEP):
    batch = read_all(state, view, env)
    assert len(batch.reward) == len(log) > 0
    for field in FIELDS:
        expected = jax.tree.map(lambda *leaves: np.array(leaves), *(row[field] for row in log))
        jax.tree.map(np.testing.assert_array_equal, getattr(batch, field), expected)


def assert_holds_logs(recorder):
    for env, log in enumerate(recorder.unwrapped.get_attr("log")):
        assert_holds(recorder.state, log, env)
    assert recorder.state.unflagged_resets == 0


def test_next_step_reset_leaves_out_the_filler_steps():
    env = Recorder(counters(), CAPACITY)
    assert isinstance(env, VectorWrapper)
    env.reset()
    play(env, 6)
    assert jrp.size(env.state) == 9
    assert_holds_logs(env)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("stride", [1, 0], ids=["changing", "constant"])
def test_automatic_manual_and_partial_resets(mode, stride):
    env = Recorder(counters(mode, stride=stride, copy=False), CAPACITY)
    env.reset()
    # Each env is reset, and is passed over, both at an episode's end and within one.
    for steps, mask in [(2, [False, True]), (3, [True, False]), (4, [False, True]), (1, None)]:
        play(env, steps)
        env.reset(options=mask and {"reset_mask": np.array(mask)})
    play(env, 3)
    assert_holds_logs(env)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("shared_memory", [True, False])
def test_async_env_that_is_reset_at_an_episodes_end(shared_memory):
    env = Recorder(counters(kind=AsyncVectorEnv, shared_memory=shared_memory), CAPACITY)
    try:
        for _ in range(2):
            env.reset()
            play(env, 2)
        assert_holds_logs(env)
    finally:
        env.close()


def test_disabled_reset():
    env = Recorder(counters(AutoresetMode.DISABLED), CAPACITY)
    env.reset()
    for _ in range(8):
        _, _, terminated, truncated, _ = play(env, 1)
        if (ended := terminated | truncated).any():
            with pytest.raises(ResetNeeded, match=re.escape(str(np.flatnonzero(ended).tolist()))):
                play(env, 1)
            env.reset(options={"reset_mask": ended})
    assert jrp.size(env.state) == 16
    assert_holds_logs(env)


def test_mode_is_the_envs_own_when_metadata_is_shared():
    env = counters(AutoresetMode.SAME_STEP)
    env.metadata["autoreset_mode"] = AutoresetMode.NEXT_STEP
    env = Recorder(gymnasium.wrappers.vector.RecordEpisodeStatistics(env), CAPACITY)
    env.reset()
    play(env, 5)
    assert_holds_logs(env)


def test_env_that_ignores_the_reset_mask():
    env = Recorder(gymnasium.make_vec("CartPole-v1", 2, max_episode_steps=1), CAPACITY)
    env.reset(seed=0)
    play(env, 1)
    obs, _ = env.reset(options={"reset_mask": np.array([True, False])})
    play(env, 1)
    np.testing.assert_array_equal(read_all(env.state, env=1).obs[1], obs[1])


def test_single_env():
    env = Recorder(Counter(stride=0), CAPACITY)
    assert isinstance(env, gymnasium.Wrapper)
    with pytest.raises(ResetNeeded):
        play(env, 1)
    for steps in (3, 1, 3):
        env.reset()
        play(env, steps)
    with pytest.raises(ResetNeeded):
        play(env, 1)
    assert_holds(env.state, env.unwrapped.log)


def test_single_env_with_autoreset():
    env = Recorder(gymnasium.Wrapper(gymnasium.wrappers.Autoreset(Counter())), CAPACITY)
    env.reset()
    play(env, 9)
    assert jrp.size(env.state) == 7
    assert_holds(env.state, env.unwrapped.log)


class Nested(Counter):
    observation_space = spaces.Dict(
        z=spaces.Tuple([spaces.Discrete(99), spaces.MultiBinary(2)]),
        a=spaces.Box(0, 99, (2, 3), np.float16),
    )
    action_space = spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.Box(0, 1, (2,))])

    def observe(self):
        self.count += 1
        grid = np.arange(6, dtype=np.float16).reshape(3, 2).T + self.count
        self.obs = {"z": (self.count, np.int8([self.count % 2, 1])), "a": grid}
        return copy.deepcopy(self.obs)

    def step(self, action):
        result = super().step(action)
        action[1][:] = 0
        return result


def test_dict_and_tuple_spaces_with_an_env_that_rewrites_its_action():
    envs = [functools.partial(Nested, length) for length in (2, 3)]
    env = Recorder(SyncVectorEnv(envs, autoreset_mode=AutoresetMode.SAME_STEP), CAPACITY)
    env.reset()
    play(env, 7)
    assert_holds_logs(env)


@pytest.mark.parametrize("frame_axis", [0, -1])
def test_only_the_newest_frame_is_kept(frame_axis):
    stacked = gymnasium.wrappers.FrameStackObservation(Counter(), 3)
    if frame_axis == -1:
        space = spaces.Box(0, 1e6, (1, 3), np.float64)
        stacked = gymnasium.wrappers.TransformObservation(stacked, np.transpose, space)
    env, seen = Recorder(stacked, CAPACITY, frame_axis=frame_axis), []
    for _ in range(2):
        env.reset()
        seen += [play(env, 1)[0].reshape(3, 1) for _ in range(3)]
    assert_holds(env.state, env.unwrapped.log)
    stacks = read_all(env.state, jrp.Transitions(frame_stack=3, padding="edge"))
    np.testing.assert_array_equal(stacks.next_obs, seen)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.slow
def test_ale_stacks_are_those_that_the_actor_saw(mode):
    def breakout(mode):
        return pytest.importorskip("ale_py.vector_env").AtariVectorEnv(
            "breakout",
            2,
            autoreset_mode=mode,
            max_num_frames_per_episode=40,
            noop_max=20,
            img_height=16,
            img_width=16,
        )

    env = Recorder(breakout(mode), CAPACITY, frame_axis=0, mean_episode_length=2)
    same_step, logs, ended = mode is AutoresetMode.SAME_STEP, ([], []), [False, False]
    obs, _ = env.reset(seed=0)
    for t in range(14):
        action = np.array([2, 3])
        new_obs, reward, terminated, truncated, info = env.step(action)
        for i in range(2):
            was_filler, ended[i] = ended[i] and not same_step, terminated[i] or truncated[i]
            next_obs = info["final_obs"][i] if ended[i] and same_step else new_obs[i]
            values = obs[i], action[i], reward[i], next_obs, terminated[i], truncated[i]
            if not was_filler:
                logs[i].append(dict(zip(FIELDS, values, strict=True)))
        obs = new_obs
        if t == 1:
            obs, _ = env.reset(options={"reset_mask": np.array([True, False])})
            logs[0][-1]["truncated"] = True
    for i, log in enumerate(logs):
        assert sum(row["truncated"] for row in log[2:]) > 0
        assert_holds(env.state, log, i, jrp.Transitions(frame_stack=4))


def test_state_is_borrowed_and_a_snapshot_is_not():
    env = Recorder(counters(), CAPACITY)
    env.reset()
    play(env, 1)
    borrowed, snapshot = env.state, env.snapshot()
    play(env, 1)
    assert borrowed.is_donated
    assert (jrp.size(snapshot), jrp.size(env.state)) == (2, 4)


def test_priorities_are_updated_in_place():
    env = Recorder(Counter(), CAPACITY, priority=jrp.Priority(alpha=1, epsilon=0))
    env.reset()
    play(env, 2)
    borrowed = env.state
    env.update_priorities(jrp.locate(borrowed, [0, 1]), [6.0, 9.0], mask=[True, False])
    assert borrowed.is_donated
    play(env, 1)
    np.testing.assert_allclose(read_all(env.state).probability, np.array([6, 1, 6]) / 13, 1e-6)


def test_assigned_state_carries_on(tmp_path):
    env = Recorder(counters(), CAPACITY)
    env.reset()
    play(env, 1)
    env.state = env.snapshot()
    play(env, 3)
    assert_holds_logs(env)

    jrp.save(tmp_path / "buffer.npz", env.state)
    resumed = Recorder(counters(), CAPACITY)
    resumed.state = jrp.load(tmp_path / "buffer.npz")
    resumed.reset()
    play(resumed, 1)
    assert read_all(resumed.state).truncated.tolist() == [False, False, True, False]
    with pytest.raises(ValueError, match=r"num_envs=2, got None"):
        env.state = Recorder(Counter(), CAPACITY).state


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        ([1], ValueError, r"action must have shape \(2,\) for this env, got \(1,\)"),
        ([0.5, 1], TypeError, "action is stored as int32"),
    ],
)
def test_bad_action_is_refused_before_the_env_moves(action, error, message):
    env = Recorder(counters(), CAPACITY)
    env.reset()
    with pytest.raises(error, match=message):
        env.step(action)
    play(env, 2)
    assert_holds_logs(env)


def test_lost_final_observation_is_an_error():
    listed = gymnasium.wrappers.vector.DictInfoToList(counters(AutoresetMode.SAME_STEP))
    env = Recorder(listed, CAPACITY)
    env.reset()
    with pytest.raises(ValueError, match="info has no 'final_obs'"):
        play(env, 2)
    assert jrp.size(env.state) == 2


def test_envs_that_cannot_be_recorded():
    with pytest.raises(TypeError, match="got str"):
        Recorder("CartPole-v1", CAPACITY)
    with pytest.raises(ValueError, match=r"frame_axis is 1, but obs has shape \(1,\)"):
        Recorder(Counter(), CAPACITY, frame_axis=1)
    env = Counter()
    env.observation_space = spaces.Dict(mission=spaces.Text(5))
    with pytest.raises(TypeError, match=r"obs\['mission'\] comes from Text"):
        Recorder(env, CAPACITY)
    env = VectorWrapper(counters())
    env.metadata = {}
    with pytest.raises(ValueError, match="does not say how it resets"):
        Recorder(env, CAPACITY)


@pytest.mark.slow
def test_fetch_relabels_as_its_compute_reward_would():
    pytest.importorskip("gymnasium_robotics")
    env = Recorder(gymnasium.make("FetchReach-v4"), CAPACITY)
    env.reset(seed=0)
    for _ in range(8):
        env.step(np.ones(4))
    batch, compute_reward = read_all(env.state), env.unwrapped.compute_reward
    with pytest.raises(TypeError, match=r"compute_reward needs concrete.*DistanceReward"):
        jrp.relabel(env.state, KEY, batch, jrp.Hindsight(compute_reward))
    hindsight = jrp.Hindsight(jrp.goals.DistanceReward(0.05), probability=1)
    batch = jax.device_get(jrp.relabel(env.state, KEY, batch, hindsight))
    expected = compute_reward(batch.next_obs["achieved_goal"], batch.obs["desired_goal"], {})
    assert set(expected) == {0, -1}
    np.testing.assert_array_equal(batch.reward, expected)


def test_env_libraries_are_optional(monkeypatch):
    for library in ("gymnasium", "gymnax", "brax", "dm_env", "jumanji"):
        monkeypatch.setitem(sys.modules, library, None)
    assert "from_gymnax" in runpy.run_path(importlib.util.find_spec("jaxreplay.adapters").origin)
    with pytest.raises(ModuleNotFoundError, match='extra "gymnasium"'):
        importlib.reload(sys.modules["jaxreplay.gymnasium"])


def test_a_recorder_keeps_its_priorities_and_refuses_tracers():
    env = Recorder(gymnasium.make("CartPole-v1"), 8, priority=jrp.Priority())
    with pytest.raises(ValueError, match="state has none"):
        env.state = Recorder(gymnasium.make("CartPole-v1"), 8).state
    with pytest.raises(TypeError, match="cannot be changed under jit"):
        jax.jit(env.update_priorities)(jrp.locate(env.state, 0), 1.0)
    assert jrp.size(env.state) == 0


def test_a_dataset_with_no_room_is_refused_before_the_env_moves():
    env = Recorder(gymnasium.make("CartPole-v1"), 8)
    episode = {"obs": np.zeros((6, 4)), "action": [0] * 5, "reward": [1] * 5, "terminal": True}
    with pytest.raises(ValueError, match="Import it with spare_capacity"):
        env.state = jrp.datasets.from_episodes([episode])


def test_a_state_assigned_after_a_reset_does_not_continue_its_episode():
    earlier, env = (Recorder(Counter(length=9, stride=0), CAPACITY) for _ in range(2))
    earlier.reset()
    earlier.step(0)
    env.reset()
    env.state = earlier.state
    env.step(0)
    env.state = env.snapshot()
    env.step(0)
    assert jrp.episode_table(env.state)["length"].tolist() == [1, 2]


def test_a_state_borrowed_before_a_step_cannot_undo_it():
    env = Recorder(Counter(), CAPACITY)
    env.reset()
    borrowed = env.state
    env.step(0)
    with pytest.raises(ValueError, match="was donated"):
        env.state = borrowed
    assert len(env.buffer) == 1


class Interrupted(Counter):
    """Moves, and then raises in place of returning observation number 4."""

    def observe(self):
        obs = super().observe()
        if self.count == 4:
            raise KeyboardInterrupt
        return obs


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_a_step_that_raised_joins_nothing(mode):
    env = Interrupted(length=9)
    env = SyncVectorEnv([lambda: Interrupted(length=9)], autoreset_mode=mode) if mode else env
    env = Recorder(env, CAPACITY)
    env.reset()
    with pytest.raises(KeyboardInterrupt):
        play(env, 3)
    play(env, 3)
    steps = read_all(env.state)
    assert (steps.obs.ravel().tolist(), steps.next_obs.ravel().tolist()) == (
        [1, 2, 5, 6],
        [2, 3, 6, 7],
    )
    assert steps.truncated.tolist() == [False, True, False, False]
    assert env.state.unflagged_resets == 0


def test_a_reset_that_raised_joins_nothing():
    env = Recorder(Interrupted(length=9), CAPACITY)
    env.reset()
    play(env, 2)
    with pytest.raises(KeyboardInterrupt):
        env.reset()
    play(env, 2)
    assert read_all(env.state).obs.ravel().tolist() == [1, 2, 5]


def stacked(env, padding="reset"):
    return gymnasium.wrappers.FrameStackObservation(env, 3, padding_type=padding)


def test_stacks_need_a_reset_after_a_step_that_raised():
    env = Recorder(stacked(Interrupted(length=9)), CAPACITY, frame_axis=0)
    env.reset()
    with pytest.raises(KeyboardInterrupt):
        play(env, 3)
    with pytest.raises(ResetNeeded, match="a frame may be missing"):
        play(env, 1)
    env.reset()
    play(env, 1)
    assert read_all(env.state).obs.ravel().tolist() == [1, 2, 5]


def test_stacks_need_a_reset_after_other_steps_are_assigned():
    env = Recorder(stacked(Counter(length=9)), CAPACITY, frame_axis=0)
    env.reset()
    empty = env.snapshot()
    for _ in range(2):
        env.step(0)
        env.state = env.snapshot()
    env.state = empty
    with pytest.raises(ResetNeeded, match="another state was assigned"):
        env.step(0)


class FireReset(gymnasium.Wrapper):
    def reset(self, **options):
        self.env.reset(**options)
        return self.env.step(1)[0], {}


class Repeat(gymnasium.Wrapper):
    def step(self, action):
        self.env.step(action)
        return self.env.step(action)


def transformed(env, function, space=None):
    return gymnasium.wrappers.TransformObservation(env, function, space)


def with_joints(env):
    space = spaces.Dict(pixels=env.observation_space, joints=spaces.Box(0, 1e6, (5,)))
    return transformed(env, lambda x: {"pixels": x, "joints": x[-1] + np.arange(5)}, space)


@pytest.mark.parametrize(
    ("wrap", "frame_axis", "message", "stored"),
    [
        (lambda env: FireReset(stacked(env)), 0, "obs starts an episode with a stack", 0),
        (lambda env: stacked(env, np.ones(1) / 2), 0, "obs starts an episode with a stack", 0),
        (lambda env: with_joints(stacked(env)), 0, r"obs\['joints'\] starts an episode", 0),
        (lambda env: Repeat(stacked(env)), 0, "obs is not the previous stack", 0),
        (lambda env: transformed(stacked(env), np.flipud), 0, "obs is not the previous stack", 0),
        (lambda env: transformed(stacked(env), lambda x: x[[1, 1, 2]]), 0, "not the previous", 1),
    ],
)
def test_stacks_that_could_not_be_rebuilt_are_refused(wrap, frame_axis, message, stored):
    def record():
        env.reset()
        play(env, 5)

    env = Recorder(wrap(Counter(length=99)), CAPACITY, frame_axis=frame_axis)
    with pytest.raises(ValueError, match=message):
        record()
    assert len(env.buffer) == stored


def test_a_wrong_frame_axis_is_refused():
    env = Recorder(stacked(gymnasium.make("CartPole-v1")), CAPACITY, frame_axis=-1)
    with pytest.raises(ValueError, match="Check frame_axis"):
        env.reset(seed=0)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_frame_axis_by_leaf(mode):
    env = SyncVectorEnv([lambda: with_joints(stacked(Counter(2), "zero"))], autoreset_mode=mode)
    with pytest.raises(ValueError, match=r"an entry for each of obs's \['joints', 'pixels'\]"):
        Recorder(env, CAPACITY, frame_axis={"pixels": 0})
    env = Recorder(env, CAPACITY, frame_axis={"pixels": 0, "joints": None})
    env.reset()
    play(env, 4)
    obs = jax.tree.map(lambda x: x[:3], read_all(env.state).next_obs)
    assert obs["pixels"].tolist() == [[2], [3], [5]]
    np.testing.assert_array_equal(obs["joints"], obs["pixels"] + np.arange(5))


def breakout(**options):
    make = pytest.importorskip("ale_py.vector_env").AtariVectorEnv
    return make("breakout", 2, img_height=16, img_width=16, **options)


def lose_lives(env):
    env.reset()
    return sum(env.step(np.ones(2, int))[2].sum() for _ in range(60))


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("frame_axis", [None, 0])
@pytest.mark.slow
def test_ale_lives_that_end_no_game_are_refused(mode, frame_axis):
    env = Recorder(breakout(autoreset_mode=mode, life_loss_info=True), 200, frame_axis=frame_axis)
    with pytest.raises(ValueError, match=r"life_loss_info=True.*episodic_life=True"):
        lose_lives(env)
    env = Recorder(breakout(autoreset_mode=mode, episodic_life=True), 200, frame_axis=frame_axis)
    assert lose_lives(env) == (jrp.episode_table(env.buffer)["ending"] == "terminated").sum() > 1


def test_ale_partial_batches_are_refused():
    with pytest.raises(ValueError, match="returns partial batches"):
        Recorder(breakout(batch_size=1), CAPACITY).reset()


@pytest.mark.filterwarnings("ignore")
def test_envpool():
    def make(**options):
        pool = pytest.importorskip("envpool").make_gymnasium
        return pool("Breakout-v5", num_envs=2, img_height=16, img_width=16, **options)

    with pytest.raises(ValueError, match="after a lost life"):
        lose_lives(Recorder(make(episodic_life=True), CAPACITY, frame_axis=0))
    with pytest.raises(ValueError, match="returns partial batches"):
        Recorder(make(batch_size=1), CAPACITY).reset()
    env, seen = Recorder(make(max_episode_steps=5), CAPACITY, frame_axis=0), []
    for steps in (5, 8):
        env.reset()
        results = [env.step(np.array([1, 2])) for _ in range(steps)]
        seen += [obs[0] for obs, *_, info in results if info["elapsed_step"][0]]
    stacks = read_all(env.state, jrp.Transitions(frame_stack=4, padding="edge"))
    np.testing.assert_array_equal(stacks.next_obs, seen)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("form", ["single", "vector", "within Gymnasium's"])
def test_gymnax_wrappers_keep_the_final_observation(form):
    wrappers = pytest.importorskip("gymnax.wrappers.gym")
    pendulum, params = sys.modules["gymnax"].make("Pendulum-v1")
    params = params.replace(max_steps_in_episode=2)
    single = functools.partial(wrappers.GymnaxToGymWrapper, pendulum, params)
    make = {
        "single": single,
        "vector": lambda: wrappers.GymnaxToVectorGymWrapper(pendulum, 1, params),
        "within Gymnasium's": lambda: SyncVectorEnv([single]),
    }
    env = Recorder(make[form](), CAPACITY)
    env.reset(seed=0)
    obs, *_, info = play(env, 2)
    play(env, 2)
    steps = read_all(env.state)
    assert steps.truncated[:3].tolist() == [False, True, False]
    np.testing.assert_array_equal(steps.next_obs[1], np.hstack(info["final_observation"]))
    assert not np.allclose(steps.next_obs[1], np.ravel(obs))

    env = Recorder(transformed(single(), np.negative), CAPACITY)
    env.reset()
    with pytest.raises(ValueError, match="Put the Recorder inside that wrapper"):
        play(env, 1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.slow
def test_a_filler_that_survives_a_reset_is_not_stored():
    pytest.importorskip("flax")
    env = Recorder(gymnasium.make_vec("phys2d/CartPole-v1", 1, max_episode_steps=2), CAPACITY)
    env.reset(seed=0)
    play(env, 2)
    env.reset()
    first = play(env, 1)[0]
    play(env, 1)
    assert len(env.buffer) == 3
    np.testing.assert_array_equal(read_all(env.state).obs[2:], first)


@pytest.mark.filterwarnings("ignore:.*WARN")
def test_gymnasium_checks_and_remakes_it():
    env = Recorder(gymnasium.make("CartPole-v1"), CAPACITY, priority=jrp.Priority())
    check_env(env, skip_render_check=True)
    remade = gymnasium.make(env.spec)
    remade.reset()
    remade.step(0)
    assert (len(remade.buffer), remade.buffer.capacity) == (1, CAPACITY)


def test_edit_adds_extras_and_replaces_the_action():
    class Guided(Counter):
        def step(self, action):
            return *super().step(2)[:-1], {"taken": 2, "cost": self.count / 4}

    def edit(step, info):
        return dataclasses.replace(step, action=info["taken"], extras={"cost": info["cost"]})

    env = Recorder(gymnasium.wrappers.Autoreset(Guided()), 9, edit=edit, extras={"cost": 0.0})
    env.reset()
    play(env, 5)
    assert_holds(env.state, env.unwrapped.log)
    assert read_all(env.state).extras["cost"].tolist() == [0.5, 0.75, 1, 1.5]

    env = Recorder(Guided(), CAPACITY, edit=edit)
    env.reset()
    with pytest.raises(ValueError, match="give the Recorder an example of them"):
        play(env, 1)
    with pytest.raises(ValueError, match="Pass edit too"):
        Recorder(Guided(), CAPACITY, extras=0.0)


class Scaled(VectorWrapper):
    def __init__(self, env, final_too):
        super().__init__(env)
        self.final_too = final_too

    def reset(self, **options):
        return 10 * self.env.reset(**options)[0], {}

    def step(self, action):
        obs, *others, info = self.env.step(action)
        for i in np.flatnonzero(info.get("_final_obs", [])) if self.final_too else ():
            info["final_obs"][i] *= 10
        return 10 * obs, *others, info


def test_a_vector_wrapper_must_change_final_observations_too():
    env = Recorder(Scaled(counters(AutoresetMode.SAME_STEP), final_too=False), CAPACITY)
    env.reset()
    with pytest.raises(ValueError, match=r"but not info\['final_obs'\]"):
        play(env, 2)
    env = Recorder(Scaled(counters(AutoresetMode.SAME_STEP), final_too=True), CAPACITY)
    env.reset()
    play(env, 3)
    assert read_all(env.state).next_obs.ravel().tolist() == [20, 30, 50]


def test_a_recorder_can_be_copied_and_wrapped():
    env = Recorder(gymnasium.make("CartPole-v1"), CAPACITY, device=jax.devices()[0])
    assert gymnasium.wrappers.RecordEpisodeStatistics(env).spec.id == "CartPole-v1"
    env.reset()
    env.step(0)
    other = copy.deepcopy(env)
    other.step(0)
    assert (len(env.buffer), len(other.buffer), other.state.unflagged_resets) == (1, 2, 0)
