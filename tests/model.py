"""A replay buffer made of Python lists, which shares no code or layout with jaxreplay."""

import copy
import math


class ListBuffer:
    def __init__(self, capacity, envs, mean_episode_length=None):
        self.slots = math.ceil(capacity / envs)
        self.room = math.inf
        if mean_episode_length:
            self.room = self.slots + math.ceil(self.slots / mean_episode_length) + 1
        self.streams = [[] for _ in range(envs)]
        self.oldest = [0] * envs
        self.unflagged_resets = 0

    def add(self, env, step):
        stream = self.streams[env]
        if stream and not ends(stream[-1]) and stream[-1]["next_obs"] != step["obs"]:
            stream[-1]["truncated"] = True
            self.unflagged_resets += 1
        stream.append(copy.deepcopy(step))
        while True:
            held = stream[self.oldest[env] :]
            observations = len(held) + 1 + sum(ends(step) for step in held[:-1])
            if len(held) <= self.slots and observations <= self.room:
                break
            self.oldest[env] += 1

    def end_episode(self, env):
        if self.streams[env] and not ends(self.streams[env][-1]):
            self.streams[env][-1]["truncated"] = True

    def held(self):
        """Every (env, t) that is held, each env's oldest first."""
        return [
            (env, t)
            for env, stream in enumerate(self.streams)
            for t in range(self.oldest[env], len(stream))
        ]

    def episodes(self):
        return sum(t == self.oldest[e] or ends(self.streams[e][t - 1]) for e, t in self.held())

    def rest_of_episode(self, env, t):
        return until_end(self.streams[env][t:])


def ends(step):
    return step["terminated"] or step["truncated"]


def until_end(steps):
    last = next((i for i, step in enumerate(steps) if ends(step)), len(steps))
    return steps[: last + 1]


def transition(steps, n_steps, gamma):
    """The row for the first of `steps`, which are the rest of its episode."""
    window = steps[:n_steps]
    first, last = window[0], window[-1]
    has_next_action = len(steps) > len(window)
    return {
        "obs": first["obs"],
        "action": first["action"],
        "extras": first["extras"],
        "reward": sum(gamma**k * step["reward"] for k, step in enumerate(window)),
        "next_obs": last["next_obs"],
        "terminated": last["terminated"],
        "truncated": last["truncated"],
        "discount": 0 if last["terminated"] else gamma ** len(window),
        "steps": len(window),
        "has_next_action": has_next_action,
        "next_action": steps[len(window)]["action"] if has_next_action else 0,
    }


def recorded_under(goal, steps, ends_on_success):
    """`steps` as the env would have given them. Reaching the goal pays 8, less the action."""
    result = copy.deepcopy(steps)
    for step in result:
        achieved = step["next_obs"]["achieved_goal"]
        step["reward"] = 8 * (achieved == goal) - step["action"]
        if ends_on_success:
            crashed = step["terminated"] and achieved != step["obs"]["desired_goal"]
            ended = step["terminated"]
            step["terminated"] = achieved == goal or crashed
            step["truncated"] |= ended and not step["terminated"]
        step["obs"]["desired_goal"] = step["next_obs"]["desired_goal"] = goal
    return until_end(result)
