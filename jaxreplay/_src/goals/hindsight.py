"""How a task's observations, rewards and endings depend on its goal."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._src.base.arguments import Scalar, check_type, fraction
from jaxreplay._src.base.pytrees import PyTree, settings, static, store
from jaxreplay._src.goals.base import Strategy, check_strategy
from jaxreplay._src.goals.strategies import Future
from jaxreplay._src.inputs.casting import as_array, cast
from jaxreplay._src.inputs.schema import summary
from jaxreplay._src.inputs.step import Step, is_terminal

StepFunction = Callable[[PyTree, PyTree, Step], Any]


def _entry(obs: PyTree, key: str) -> PyTree:
    if not isinstance(obs, Mapping) or key not in obs:
        raise ValueError(
            f"Hindsight looks for obs[{key!r}], but obs is {summary(obs)}. For other layouts, "
            "pass all three functions achieved_goal, desired_goal and with_goal."
        )
    return obs[key]


def _achieved_goal(obs: PyTree) -> PyTree:
    return _entry(obs, "achieved_goal")


def _desired_goal(obs: PyTree) -> PyTree:
    return _entry(obs, "desired_goal")


def _with_goal(obs: PyTree, goal: PyTree) -> PyTree:
    _desired_goal(obs)
    mapping: Any = type(obs)
    return mapping({**obs, "desired_goal": goal})


@settings
class Hindsight:
    """Says how rows get new goals, and what follows from them; for `sample` and `relabel`.

    All functions are written for one step, with no batch axis.

    Attributes:
        reward_fn: `(achieved_goal, goal, step) -> reward`. `achieved_goal` is that of
            `step.next_obs`; `step` is as stored, for action costs and real failures.
        terminated_fn: With the same arguments, whether reaching `goal` ends the episode. A stored
            termination that it does not explain stays; one that it does becomes a truncation.
            Without it, the stored flags stand.
        strategy: Chooses the new goal; one of `jaxreplay.goals`.
        probability: The chance that a row is relabeled, which may be traced.
        achieved_goal: `obs -> goal`; by default `obs["achieved_goal"]`.
        desired_goal: `obs -> goal`; by default `obs["desired_goal"]`.
        with_goal: `(obs, goal) -> obs`; by default it replaces `obs["desired_goal"]`.

    Examples:
        >>> import jax, jaxreplay as jrp
        >>> obs = {"achieved_goal": 0.0, "desired_goal": 9.0}
        >>> step = jrp.Step(obs, 1, -1.0, obs | {"achieved_goal": 0.5}, False, False)
        >>> state = jrp.add(jrp.init(step, capacity=10), step)
        >>> hindsight = jrp.Hindsight(jrp.goals.DistanceReward(0.1), probability=1)
        >>> batch = jrp.sample(state, jax.random.key(0), 2, hindsight=hindsight)
        >>> batch.obs["desired_goal"].tolist(), batch.reward.tolist()
        ([0.5, 0.5], [0.0, 0.0])
    """

    reward_fn: StepFunction = static()
    terminated_fn: StepFunction | None = static(default=None)
    strategy: Strategy = dataclasses.field(default_factory=Future)
    probability: Scalar = 0.8
    achieved_goal: Callable[[PyTree], PyTree] = static(default=_achieved_goal)
    desired_goal: Callable[[PyTree], PyTree] = static(default=_desired_goal)
    with_goal: Callable[[PyTree, PyTree], PyTree] = static(default=_with_goal)

    def __post_init__(self) -> None:
        for name in ("reward_fn", "terminated_fn", "achieved_goal", "desired_goal", "with_goal"):
            function = getattr(self, name)
            if not callable(function) and (name, function) != ("terminated_fn", None):
                raise TypeError(f"{name} must be a function, got {function!r}.")
        check_strategy(self.strategy)
        store(self, probability=fraction("probability", self.probability))


def check_hindsight(hindsight: Hindsight) -> None:
    check_type("hindsight", hindsight, Hindsight, "Pass jaxreplay.Hindsight(reward_fn).")


def goal_reached_at(task: Hindsight, obs: PyTree) -> PyTree:
    """The goal that `obs` achieves, in the form of a desired goal."""
    return _like(
        "achieved_goal(obs)", task.achieved_goal(obs), "desired_goal(obs)", task.desired_goal(obs)
    )


def obs_under(task: Hindsight, goal: PyTree, obs: PyTree) -> PyTree:
    """`obs` as it would have been, had `goal` been the desired one."""
    return _like("with_goal(obs, goal)", task.with_goal(obs, goal), "obs", obs)


def step_under(task: Hindsight, goal: PyTree, step: Step) -> Step:
    """`step` as the env would have given it, had `goal` been the desired one."""
    achieved = task.achieved_goal(step.next_obs)
    reward = _result("reward_fn", task.reward_fn, (achieved, goal, step), step.reward)
    terminated = step.terminated
    if task.terminated_fn is not None:
        reached, reached_before = (
            _result("terminated_fn", task.terminated_fn, (achieved, g, step), step.terminated)
            for g in (goal, task.desired_goal(step.obs))
        )
        terminated = reached | (step.terminated & ~reached_before)
    relabeled = step.replace(
        obs=obs_under(task, goal, step.obs),
        next_obs=obs_under(task, goal, step.next_obs),
        reward=reward,
        terminated=terminated,
    )
    # An episode that ended by reaching the old goal still ends here.
    return relabeled.replace(
        truncated=step.truncated | (is_terminal(step) & ~is_terminal(relabeled))
    )


def _result(name: str, function: StepFunction, arguments: tuple[Any, ...], stored: Array) -> Array:
    """Calls a user's function, whose result must be like the `stored` value that it replaces."""
    try:
        value = function(*arguments)
    except jax.errors.JAXTypeError as error:
        raise TypeError(
            f"{name} is compiled, but {getattr(function, '__qualname__', function)} needs concrete "
            "values, as NumPy and Python's `if` do. Write it with jax.numpy. In place of Gymnasium-"
            "Robotics' sparse compute_reward, pass jaxreplay.goals.DistanceReward(threshold), with "
            "0.05 for Fetch; in place of compute_terminated, goals.WithinDistance(threshold), or "
            "nothing if reaching the goal does not end the episode."
        ) from error
    result = jnp.asarray(as_array(f"The result of {name}", value))
    if result.shape != stored.shape:
        remedy = "reduce over the goal's axes"
        if result.ndim < stored.ndim:
            remedy = "return a value for each entry of the stored one, such as one per agent"
        raise ValueError(
            f"{name} must return shape {stored.shape}, got {result.shape}. It is called on one "
            f"step, with no batch axis, so {remedy}."
        )
    return result.astype(stored.dtype)


def _like(name: str, tree: PyTree, model_name: str, model: PyTree) -> PyTree:
    """`tree` in the dtypes of `model`, whose shapes it must have."""
    tree, model = jax.tree.map(jnp.asarray, (tree, model))
    if jax.tree.map(jnp.shape, tree) != jax.tree.map(jnp.shape, model):
        raise ValueError(
            f"{name} must be shaped like {model_name}, which is {summary(model)}, got "
            f"{summary(tree)}. Check Hindsight's achieved_goal, desired_goal and with_goal."
        )
    return jax.tree.map(
        lambda a, b: cast(model_name, a, b.dtype, any_number=b.dtype != bool), tree, model
    )
