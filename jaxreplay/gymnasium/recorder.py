"""The wrapper that turns an env's calls into steps of a buffer."""

from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from jaxreplay.creation import init
from jaxreplay.episodes.index import Index
from jaxreplay.episodes.schema import summary
from jaxreplay.episodes.state import State, check_state
from jaxreplay.episodes.writing import end_episode
from jaxreplay.gymnasium.resets import autoreset_mode, reset_cancels_filler, restarted_envs
from jaxreplay.gymnasium.spaces import Layout, Leaf
from jaxreplay.gymnasium.transfer import add_in_place
from jaxreplay.priorities import update_priorities
from jaxreplay.pytrees import is_concrete
from jaxreplay.step import Step


class Recorder:
    """Wraps a single or vector env, and adds each of its transitions to `state`.

    It is a `gymnasium.Wrapper` or a `VectorWrapper`, as `env` needs, and returns what `env` does.

    Args:
        capacity: In transitions, all envs together.
        frame_axis: For observations that arrive as stacks, the axis of frames in each leaf of one
            env's. Only the newest frame is stored, and a view's `frame_stack` restores the rest.
        options: Passed to `jaxreplay.init`.

    >>> import jaxreplay as jrp
    >>> env = Recorder(gymnasium.make("CartPole-v1"), capacity=100)
    >>> obs, info = env.reset(seed=0)
    >>> obs, reward, terminated, truncated, info = env.step(1)
    >>> int(jrp.size(env.state))
    1
    """

    env: Any

    def __new__(cls, env: Any = None, *arguments: Any, **options: Any) -> "Recorder":
        if cls is Recorder:
            cls = VectorRecorder if isinstance(env, VectorEnv) else SingleRecorder
        return object.__new__(cls)

    def __init__(
        self, env: Any, capacity: int, *, frame_axis: int | None = None, **options: Any
    ) -> None:
        if isinstance(env, VectorEnv):
            num_envs, spaces = env.num_envs, (env.single_observation_space, env.single_action_space)
        elif isinstance(env, gymnasium.Env):
            num_envs, spaces = None, (env.observation_space, env.action_space)
        else:
            raise TypeError(
                f"env must be a gymnasium.Env or VectorEnv, got {type(env).__name__}. For other "
                "libraries, see jaxreplay.adapters."
            )
        super().__init__(env)  # type: ignore[call-arg]  # The wrapper class that __new__ chose.
        self._mode = autoreset_mode(env)
        self._observations = Layout("obs", spaces[0], frame_axis)
        self._actions = Layout("action", spaces[1])
        obs, action = self._observations.example, self._actions.example
        example = Step(obs, action, 0.0, obs, False, False)
        self._state = init(example, capacity, num_envs=num_envs, **options)
        self._axes = tuple(self._state.schema.axes.values())
        self._reward = Leaf("reward", (), self._state.schema.example.reward.dtype)
        self._obs: list[np.ndarray] = []
        self._running = np.zeros(self._axes, bool)
        self._just_reset = np.zeros(self._axes, bool)
        self._was_assigned = False

    @property
    def state(self) -> State:
        """The buffer, borrowed until the next `step`, `reset` or `update_priorities`.

        A state that is assigned is taken over, and so is consumed by the next of those calls. It
        keeps its own capacity and options.
        """
        return self._state

    @state.setter
    def state(self, state: State) -> None:
        check_state(state)
        _check_concrete(state)
        if state.num_envs != self._state.num_envs:
            raise ValueError(
                f"state must have this env's num_envs={self._state.num_envs}, got "
                f"{state.num_envs}. A dataset importer takes num_envs too."
            )
        if state.schema != self._state.schema:
            raise ValueError(
                f"state must hold this env's steps, {summary(self._state.schema.example)}, got "
                f"{summary(state.schema.example)}. Use one with the same spaces and frame_axis."
            )
        state.check_takes_steps()
        if self._state.priorities and not state.priorities:
            raise ValueError(
                "This Recorder has priorities, but state has none, so they would stop working. "
                "Make or import the state with priority=, or the Recorder without it."
            )
        self._state, self._was_assigned = state, True

    def snapshot(self) -> State:
        """A copy of `state` that stays usable."""
        check_state(self._state)
        return jax.tree.map(jnp.copy, self._state)

    def update_priorities(self, index: Index, errors: Any, *, mask: Any = None) -> None:
        """`jaxreplay.update_priorities` on `state`, in place."""
        _check_concrete((index, errors, mask))
        self._state = update_priorities(self._state, index, errors, mask=mask, donate=True)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        """Resets the env, and closes the episodes that this cuts short as truncated."""
        check_state(self._state)
        # Read first, since Gymnasium removes it from the options.
        reset_mask = options.get("reset_mask") if options and self._axes else None
        obs, info = self.env.reset(seed=seed, options=options)
        before, self._obs = self._obs, self._observations.read(obs, self._axes)
        restarted = np.ones(self._axes, bool)
        if reset_mask is not None and before:
            restarted = restarted_envs(self.env, reset_mask, before, self._obs)
        if not before or self._mode is AutoresetMode.DISABLED or reset_cancels_filler(self.env):
            self._running = self._running | restarted
        self._state = end_episode(self._state, restarted, donate=True)
        self._just_reset |= restarted
        return obs, info

    def step(self, action: Any) -> Any:
        """Steps the env, and records what it did."""
        check_state(self._state)
        obs, running, axes = self._obs, self._running, self._axes
        if not obs or (self._mode is AutoresetMode.DISABLED and not running.all()):
            raise ResetNeeded(
                f"No episode is running in env(s) {np.flatnonzero(~running).tolist()}. Call reset "
                "before step."
            )
        stored_action = self._actions.read(action, axes)
        result = new_obs, reward, terminated, truncated, info = self.env.step(action)

        # A state that was assigned after the reset has missed it.
        if self._was_assigned and self._just_reset.any():
            self._state = end_episode(self._state, self._just_reset, donate=True)
        self._just_reset, self._was_assigned = np.zeros(axes, bool), False

        # If the result proves malformed, the next step must not start from a stale observation.
        self._obs, self._running = [], np.zeros(axes, bool)
        reward = self._reward.read(reward, axes)
        terminated, truncated = _TERMINATED.read(terminated, axes), _TRUNCATED.read(truncated, axes)
        new_obs = next_obs = self._observations.read(new_obs, axes)
        ended = terminated | truncated
        same_step = self._mode is AutoresetMode.SAME_STEP
        if same_step and ended.any():
            next_obs = self._with_final_obs(new_obs, ended, info)
        leaves = [*obs, *stored_action, reward, *next_obs, terminated, truncated]
        self._state = add_in_place(self._state, leaves, mask=running)
        self._obs, self._running = new_obs, running if same_step else ~ended
        return result

    def _with_final_obs(
        self, obs: list[np.ndarray], ended: np.ndarray, info: Any
    ) -> list[np.ndarray]:
        if "final_obs" not in info:
            raise ValueError(
                "An episode ended under same-step autoreset, but info has no 'final_obs'. Put "
                "Recorder inside the wrappers that change info."
            )
        obs = [leaf.copy() for leaf in obs]
        # The flags say which entries count, as ale-py gives no mask.
        for env in np.flatnonzero(ended):
            final_obs = self._observations.read(info["final_obs"][env], ())
            for leaf, final in zip(obs, final_obs, strict=True):
                leaf[env] = final
        return obs


def _check_concrete(arguments: Any) -> None:
    if not is_concrete(arguments):
        raise TypeError(
            "A Recorder cannot be changed under jit. Return the errors, or the new state, from "
            "the jitted function, and give them to the Recorder outside it."
        )


class SingleRecorder(Recorder, gymnasium.Wrapper[Any, Any, Any, Any]):
    pass


class VectorRecorder(Recorder, VectorWrapper):
    pass


_TERMINATED, _TRUNCATED = (Leaf(name, (), np.dtype(bool)) for name in ("terminated", "truncated"))
