"""A replay buffer made of Python lists, which shares no code or layout with jaxreplay."""

import collections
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
        self.masses, self.largest_mass, self.skipped_priorities = {}, 1, 0
        self.own_masses = {}

    def add(self, env, step, error=None):
        stream = self.streams[env]
        if error is not None and math.isfinite(error):
            self.own_masses[env, len(stream)] = abs(error)
        self.skipped_priorities += error is not None and not math.isfinite(error)
        if stream and not ends(stream[-1]) and stream[-1]["next_obs"] != step["obs"]:
            stream[-1]["truncated"] = True
            self.unflagged_resets += 1
        stream.append(copy.deepcopy(step))
        self.evict(env)

    def evict(self, env):
        while True:
            held = self.streams[env][self.oldest[env] :]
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

    def start(self, env, t):
        """The first step of t's episode, evicted or not."""
        while t and not ends(self.streams[env][t - 1]):
            t -= 1
        return t

    def earlier(self, env, t):
        return self.streams[env][self.start(env, t) : t]

    def eligible(self, frame_stack=None, complete_length=1):
        def has_frames(env, t):
            return max(t - (frame_stack or 1) + 1, self.start(env, t)) >= self.oldest[env]

        def is_complete(steps):
            return len(steps) >= complete_length or ends(steps[-1])

        return [
            name
            for name in self.held()
            if has_frames(*name) and is_complete(self.rest_of_episode(*name))
        ]

    def starts(self, length, boundary, stride, frame_stack=None):
        def fits(env, t):
            if boundary == "cross":
                return t % stride == 0 and t + length <= len(self.streams[env])
            room = len(self.rest_of_episode(env, t))
            return len(self.earlier(env, t)) % stride == 0 and (boundary == "pad" or room >= length)

        return [name for name in self.eligible(frame_stack) if fits(*name)]

    def whole_episodes(self):
        return [
            name
            for name in self.held()
            if not self.earlier(*name) and ends(self.rest_of_episode(*name)[-1])
        ]

    def give_masses(self, names):
        known = self.own_masses | self.masses
        self.masses = {name: known.get(name, self.largest_mass) for name in names}

    def among_newest(self, names, count):
        share = math.ceil(count / len(self.streams))
        return [(env, t) for env, t in names if t >= len(self.streams[env]) - share]

    def update_priorities(self, names, errors):
        known = [(name, e) for name, e in zip(names, errors, strict=True) if name in self.masses]
        finite = sorted((abs(error), name) for name, error in known if math.isfinite(error))
        self.skipped_priorities += len(known) - len(finite)
        if not finite:
            return
        lowest, highest = finite[0][0], finite[-1][0]
        self.masses |= {name: lowest for name, _ in known} | {name: m for m, name in finite}
        if highest:
            self.largest_mass = max(self.largest_mass / 2, highest)

    def resize(self, capacity, mean_episode_length):
        other = ListBuffer(capacity, len(self.streams), mean_episode_length)
        self.slots, self.room = other.slots, other.room
        for env in range(len(self.streams)):
            self.evict(env)


def terminates(step):
    flags = step["terminated"]
    return all(flags) if isinstance(flags, list) else flags


def ends(step):
    return terminates(step) or step["truncated"]


def lives(steps):
    """For each agent, `steps` with its own reward and flag, up to the one that terminates it."""
    for agent in range(len(steps[0]["reward"])):
        own = [s | {k: s[k][agent] for k in ("reward", "terminated")} for s in steps]
        last = next((i for i, step in enumerate(own) if step["terminated"]), len(own))
        yield own[: last + 1]


def until_end(steps):
    last = next((i for i, step in enumerate(steps) if ends(step)), len(steps))
    return steps[: last + 1]


def frames(observations, frame_stack, padding):
    """The last of an episode's `observations`, stacked."""
    if frame_stack is None:
        return observations[-1]
    filler = observations[0] if padding == "edge" else dict.fromkeys(observations[0], 0)
    stack = ([filler] * frame_stack + observations)[-frame_stack:]
    return {key: [frame[key] for frame in stack] for key in filler}


def transition(earlier, steps, n_steps, gamma, frame_stack=None, padding="zeros"):
    """The row for the first of `steps`. With `earlier`, they make up its episode."""
    window = steps[:n_steps]
    first, last = window[0], window[-1]
    has_next_action = len(steps) > len(window)

    def outcome(steps):
        reward = sum(gamma**k * step["reward"] for k, step in enumerate(steps))
        terminated = steps[-1]["terminated"]
        return reward, terminated, 0 if terminated else gamma ** len(window)

    if isinstance(first["terminated"], list):
        reward, terminated, discount = map(list, zip(*map(outcome, lives(window)), strict=True))
    else:
        reward, terminated, discount = outcome(window)
    return {
        "obs": frames([step["obs"] for step in [*earlier, first]], frame_stack, padding),
        "action": first["action"],
        "extras": first["extras"],
        "reward": reward,
        "next_obs": frames(
            [step["obs"] for step in earlier + window] + [last["next_obs"]], frame_stack, padding
        ),
        "terminated": terminated,
        "truncated": last["truncated"],
        "discount": discount,
        "steps": len(window),
        "has_next_action": has_next_action,
        "next_action": steps[len(window)]["action"] if has_next_action else 0,
    }


def sequence(earlier, steps, length, frame_stack=None, padding="zeros"):
    """The rows of a sequence's steps, up to where its padding begins."""
    result = []
    for step in steps[:length]:
        seen = [before["obs"] for before in [*earlier, step]]
        stacks = {
            "obs": frames(seen, frame_stack, padding),
            "next_obs": frames([*seen, step["next_obs"]], frame_stack, padding),
        }
        result.append({**step, **stacks, "is_first": not earlier, "mask": True})
        earlier = [] if ends(step) else [*earlier, step]
    return result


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
    return result


def goal_chances(model, env, t, kind, setting=None):
    """The chance of each goal (env, step, field) for transition t."""
    ahead = len(model.rest_of_episode(env, t))
    first = max(model.start(env, t), model.oldest[env])

    def state(k):
        return (env, t + k - 1, "next_obs") if t + k > first else (env, first, "obs")

    if kind == "Mix":
        weights = collections.Counter()
        for weight, option in setting:
            for goal, chance in goal_chances(model, env, t, *option).items():
                weights[goal] += weight * chance
    elif kind in ("clip", "renormalize"):
        weights = {state(k): setting ** (k - 1) for k in range(1, ahead + 1)}
        if kind == "clip":
            weights[state(ahead)] /= max(1 - setting, 1e-30)
    else:
        goals = {
            "Future": [state(k) for k in range(1, ahead + 1)],
            "Final": [state(ahead)],
            "Episode": [state(k) for k in range(first - t + 1, ahead + 1)],
            "Random": [(*name, "next_obs") for name in model.held()],
            "Current": [(env, t, "obs")],
            "Offset": [state(min(setting or 0, ahead))],
        }
        weights = dict.fromkeys(goals[kind], 1)
    total = sum(weights.values())
    return {goal: weight / total for goal, weight in weights.items() if weight / total > 1e-20}
