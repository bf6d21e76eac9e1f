"""Follows the episodes of an env through its calls, and stores the transitions among them."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv

from jaxreplay._src.base.arguments import check_type
from jaxreplay._src.base.pytrees import PyTree
from jaxreplay._src.episodes.state import State
from jaxreplay._src.host.buffer import Buffer
from jaxreplay._src.host.gymnasium import resets
from jaxreplay._src.host.gymnasium.spaces import Layout, Leaf
from jaxreplay._src.host.gymnasium.stacks import Seen, Stacks
from jaxreplay._src.host.gymnasium.wrappers import WrapperWatch
from jaxreplay._src.inputs.step import Step

_TERMINATED, _TRUNCATED = (Leaf(name, (), np.dtype(bool)) for name in ("terminated", "truncated"))
_FINAL_OBS_CHECKS = 8


class Tracker:
    """Steps and resets an env, and adds each true transition to `buffer`.

    A call that raises may or may not have moved the env. So the latest observation is forgotten
    before each call, and set again from its result. After a call that raised, the next step thus
    has no observation to start from: it is not stored, and the episode is cut there.
    """

    def __init__(
        self,
        env: Any,
        capacity: int,
        frame_axis: Any,
        edit: Callable[[Step, Any], Step] | None,
        extras: PyTree,
        **options: Any,
    ) -> None:
        if extras is not None and edit is None:
            raise ValueError("extras is only their example. Pass edit too, which fills them in.")
        self._env, self._mode, self._edit = env, resets.autoreset_mode(env), edit
        num_envs, prefix = (env.num_envs, "single_") if isinstance(env, VectorEnv) else (None, "")
        self._observations = Layout("obs", getattr(env, f"{prefix}observation_space"), frame_axis)
        self._actions = Layout("action", getattr(env, f"{prefix}action_space"))
        obs = self._observations.example
        example = Step(obs, self._actions.example, 0.0, obs, False, False, extras)
        self.buffer = Buffer(example, capacity, num_envs=num_envs, **options)
        self._schema = schema = self.buffer._staging.schema
        self._axes = tuple(schema.axes.values())
        self._reward = Leaf("reward", (), schema.example.reward.dtype)
        self._stacks = Stacks(self._observations.leaves, self._axes)
        self._watch = WrapperWatch(env, self._mode)
        self._games = resets.AtariGames.of(env)
        self._all, self._none = np.ones(self._axes, bool), np.zeros(self._axes, bool)

        self._steps = 0
        self._was_reset = self._was_assigned = False
        self._seen: Seen | None = None
        # Under next-step reset, the step after an episode's end is a filler, which only returns a
        # first observation. These are the envs whose next step is a true transition.
        self._running: np.ndarray | None = self._all
        self._just_reset = self._none

    def go_on_in(self, state: State, same_steps: bool) -> None:
        """Records into `state` from now on. Unless it has the `same_steps`, it lacks frames."""
        self.buffer._replace_state(state)
        self._was_assigned = True
        if self._stacks.names and not same_steps and not self._just_reset.all():
            self._seen = None

    def reset(self, seed: Any, options: dict[str, Any] | None) -> tuple[Any, Any]:
        # Read first, since Gymnasium removes it from the options.
        reset_mask = options.get("reset_mask") if options and self._axes else None
        before, running = self._seen, self._running
        self._seen = self._running = None
        result = obs, info = self._env.reset(seed=seed, options=options)
        obs, restarted = self._observations.read(obs, self._axes), self._all
        if reset_mask is not None and before:
            newest = self._stacks.newest(obs)
            restarted = resets.restarted_envs(self._env, reset_mask, before.stored, newest)
        self.buffer.end_episode(restarted)
        self._just_reset, self._was_reset = self._just_reset | restarted, True

        if self._mode is not AutoresetMode.NEXT_STEP or resets.reset_cancels_filler(self._env):
            if running is not None:
                running = running | restarted
            elif reset_mask is None:
                running = self._all
        self._running = running
        if self._games:
            self._games.note(info)
        self._stacks.check_start(obs, restarted)
        self._seen = self._stacks.keep(obs)
        return result

    def step(self, action: Any) -> Any:
        before, running, axes, stacks = self._seen, self._running, self._axes, self._stacks
        self._check_can_step()
        stored_action = [leaf.copy() for leaf in self._actions.read(action, axes)]
        if before is None or running is None:
            self.buffer.end_episode()
            before, running = None, self._none
        elif self._was_assigned and self._just_reset.any():
            # The reset closed episodes only in the former state, so close them in the assigned one.
            self.buffer.end_episode(self._just_reset)
        self._seen, self._running = None, None
        self._just_reset, self._was_assigned = self._none, False

        result = obs, reward, terminated, truncated, info = self._watch.step(action)

        terminated, truncated = _TERMINATED.read(terminated, axes), _TRUNCATED.read(truncated, axes)
        ended = terminated | truncated
        any_ended, same_step = np.count_nonzero(ended), self._mode is AutoresetMode.SAME_STEP
        self._running = ~ended if any_ended and not same_step else self._all
        obs = next_obs = self._observations.read(obs, axes)
        restarted = ended if same_step else ~running
        if self._games:
            self._games.check(info, restarted if before else self._none)
        if any_ended:
            next_obs = self._with_final_obs(obs, ended, info)
        elif self._steps < _FINAL_OBS_CHECKS:
            self._check_final_obs(obs, info)
        if stacks.names:
            if before:
                stacks.check_shift(before, next_obs, running)
            stacks.check_start(obs, restarted if before else self._all)
            next_obs = stacks.newest(next_obs)
        seen = stacks.keep(obs)
        if before:
            reward = self._reward.read(reward, axes)
            leaves = [*before.stored, *stored_action, reward, *next_obs, terminated, truncated]
            self._store(leaves, running, info)
        self._seen = seen
        return result

    def _check_can_step(self) -> None:
        running = self._running if self._was_reset else self._none
        must_be_reset = self._mode is AutoresetMode.DISABLED or not self._was_reset
        if must_be_reset and running is not None and running is not self._all and not running.all():
            raise ResetNeeded(
                f"No episode is running in env(s) {np.flatnonzero(~running).tolist()}. Call reset "
                "before step."
            )
        if self._seen is None and self._stacks.names:
            raise ResetNeeded(
                "The last call raised or another state was assigned, so a frame may be missing, "
                "and this episode's stacks could not be rebuilt. Call reset before step."
            )

    def _store(self, leaves: list[np.ndarray], mask: np.ndarray, info: Any) -> None:
        if self._edit is not None:
            if not mask.any():
                return
            leaves = self._edited(self._edit, leaves, mask, info)
        self.buffer._staging.add_leaves(leaves, mask)
        self._steps += 1

    def _edited(
        self, edit: Callable[..., Any], leaves: list[np.ndarray], mask: np.ndarray, info: Any
    ) -> list[np.ndarray]:
        schema = self._schema
        extras = [np.zeros(self._axes + x.shape, x.dtype) for x in schema.leaves[len(leaves) :]]
        step = edit(schema.treedef.unflatten([x.copy() for x in leaves] + extras), info)
        check_type("The result of edit", step, Step, "Return dataclasses.replace(step, ...).")
        if step.extras is not None and not extras:
            raise ValueError("edit gave extras, so give the Recorder an example of them: extras=.")
        return schema.conform_leaves(step, mask, timed=False, copy=False)[0]

    def _with_final_obs(self, obs: list[np.ndarray], ended: Any, info: Any) -> list[np.ndarray]:
        """`obs`, with the last observation of each episode that ended in place of a first one."""
        final_obs = resets.final_observations(info, self._mode)
        if final_obs is None:
            return obs
        obs = [leaf.copy() for leaf in obs]
        # ale-py gives no mask for its final observations, so go by the envs' flags.
        for env in np.argwhere(ended).tolist():
            final = self._observations.read(resets.entry(final_obs, env), ())
            for leaf, value in zip(obs, final, strict=True):
                leaf[tuple(env)] = value
        return obs

    def _check_final_obs(self, obs: list[np.ndarray], info: Any) -> None:
        """gymnax gives a final observation at every step, which within an episode must be `obs`."""
        if "final_observation" in info and np.all(info.get("_final_observation", True)):
            final = self._with_final_obs(obs, self._all, info)
            if any(a.tobytes() != b.tobytes() for a, b in zip(obs, final, strict=True)):
                raise ValueError(
                    "A wrapper changes the observations but not info['final_observation'], from "
                    "which each episode's last one is taken. Put the Recorder inside that wrapper."
                )
