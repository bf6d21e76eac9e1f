"""Measures offloaded frames: their memory, their speed, and a buffer larger than memory."""

import argparse
import concurrent.futures
import itertools
import multiprocessing
import pathlib
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import command
import jax
import lz4.block
import numpy as np
from ale_py.vector_env import AtariVectorEnv
from timing import Contender, from_python, machine, race

import jaxreplay as jrp

GAMES = ["pong", "breakout", "seaquest", "ms_pacman", "space_invaders"]
NOISE = "noise"
ADDS, BATCH_SIZE, FRAMES, STEPS, GAMMA, ALPHA, BETA = 4, 32, 4, 3, 0.99, 0.6, 0.4
VIEW = jrp.Transitions(STEPS, GAMMA, frame_stack=FRAMES)
BLOCK = 500


class Sizes(NamedTuple):
    played: int = 10_000
    """Steps of random play per game, which are then repeated."""
    memory_capacity: int = 1_000_000
    speed_capacity: int = 100_000
    memory_limit: int = 5 * 2**28
    disk_bytes: int = 3 * memory_limit


TINY = Sizes(played=BLOCK, memory_capacity=BLOCK, speed_capacity=BLOCK, disk_bytes=2**23)


def play(game: str, count: int, shape: tuple[int, ...] = (84, 84)) -> jrp.Step:
    """`count` steps of random play in whole episodes, with the usual 84x84 gray frames."""
    rng = np.random.default_rng(0)
    if game == NOISE:
        frames = rng.integers(0, 256, (count + 1, *shape), np.uint8)
        zeros, ends = np.zeros(count, np.int32), np.arange(count) == count - 1
        return jrp.Step(frames[:-1], zeros, np.float32(zeros), frames[1:], ends, zeros > 0)
    env, steps, ended = AtariVectorEnv(game, 1, stack_num=1), [], False
    obs = env.reset(seed=0)[0]
    while len(steps) < count:
        action = rng.integers(env.single_action_space.n, size=1, dtype=np.int32)
        next_obs, reward, terminated, truncated, _ = env.step(action)
        if not ended:
            flags = terminated[0], truncated[0] or len(steps) == count - 1
            steps.append((obs[0, 0], action[0], np.float32(reward[0]), next_obs[0, 0], *flags))
        obs, ended = next_obs, terminated[0] or truncated[0]
    return jrp.Step(*map(np.array, zip(*steps, strict=True)))


def part(steps: jrp.Step, at: Any) -> jrp.Step:
    return jax.tree.map(lambda leaf: leaf[at, ...], steps)


def blocks_of(steps: jrp.Step, count: int) -> Iterator[jrp.Step]:
    """At least `count` steps, going round `steps`."""
    blocks = [part(steps, slice(t, t + BLOCK)) for t in range(0, len(steps.reward), BLOCK)]
    return itertools.islice(itertools.cycle(blocks), -(-count // BLOCK))


def status(field: str) -> int:
    """A figure of this process's memory, in bytes."""
    lines = pathlib.Path("/proc/self/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


def memory_cell(game: str, sizes: Sizes) -> tuple[jrp.Step, float]:
    """The game's steps, and the process's growth per frame, once filled and turned over twice."""
    steps, capacity = play(game, sizes.played), sizes.memory_capacity
    buffer = jrp.Buffer(part(steps, 0), capacity, priority=jrp.Priority(), offload=jrp.Compressed())
    empty = status("VmRSS")
    for block in blocks_of(steps, 3 * capacity):
        buffer.extend(block)
    buffer.sample(BATCH_SIZE, VIEW)
    return steps, (status("VmRSS") - empty) / capacity


class Lz4Buffer:
    """Frames as lz4 blocks in a list, each stored once, with a sum tree and n steps in NumPy.

    It leaves out each episode's final observation, and ignores the seam of its ring.
    """

    def __init__(self, capacity: int) -> None:
        self.frames, self._count = [b""] * capacity, 0
        self._action, self._episode = np.zeros((2, capacity), np.int32)
        self._reward, self._terminated = np.zeros(capacity, np.float32), np.zeros(capacity, bool)
        # Two levels of sums take fewer NumPy calls than a binary tree.
        side = int(np.ceil(capacity**0.5))
        self._masses, self._sums = np.zeros((side, side)), np.zeros(side)
        self._episodes, self._largest, self._rng = 1, 1.0, np.random.default_rng(0)

    def add(self, step: jrp.Step) -> None:
        at = self._count % len(self.frames)
        packed = lz4.block.compress(step.obs, store_size=False)
        self.frames[at], self._episode[at] = packed, self._episodes
        self._action[at], self._reward[at] = step.action, step.reward
        self._terminated[at] = step.terminated
        row, column = divmod(at, len(self._sums))
        self._sums[row] += self._largest - self._masses[row, column]
        self._masses[row, column] = self._largest
        self._count += 1
        self._episodes += bool(step.terminated or step.truncated)

    def sample(self) -> tuple[np.ndarray, Any]:
        totals = self._sums.cumsum()
        rows = np.searchsorted(totals, self._rng.random(BATCH_SIZE) * totals[-1])
        within = self._masses[rows].cumsum(1)
        columns = (within < self._rng.random((BATCH_SIZE, 1)) * within[:, -1:]).sum(1)
        index, weight = rows * len(totals) + columns, self._masses[rows, columns] ** -BETA
        window = (index[:, None] + np.arange(1 - FRAMES, STEPS + 1)) % len(self.frames)
        inside = self._episode[window] == self._episode[index, None]
        unpack, held = lz4.block.decompress, self.frames
        data = bytearray().join([unpack(held[at], 84 * 84) for at in window.ravel().tolist()])
        frames = np.frombuffer(data, np.uint8).reshape(*window.shape, 84, 84)
        frames[~inside] = 0
        ahead, counted = window[:, FRAMES - 1 : -1], inside[:, FRAMES - 1 : -1]
        reward = (self._reward[ahead] * counted) @ GAMMA ** np.arange(STEPS)
        discount = GAMMA ** counted.sum(1) * ~(self._terminated[ahead] & counted).any(1)
        batch = frames[:, :FRAMES], self._action[index], reward, frames[:, STEPS:], discount
        return index, jax.device_put((*batch, weight / weight.max()))

    def update_priorities(self, index: np.ndarray, errors: np.ndarray) -> None:
        rows, columns = np.divmod(index, len(self._sums))
        self._masses[rows, columns] = masses = errors**ALPHA
        self._sums[rows] = self._masses[rows].sum(1)
        self._largest = max(self._largest, masses.max())


def contender(
    buffer: Any, sample: Callable[[], Any], steps: list[jrp.Step], nbytes: int
) -> Contender:
    stream, errors = itertools.cycle(steps), np.linspace(0.1, 2, BATCH_SIZE, dtype=np.float32)

    def cycle(_: int) -> None:
        for step in itertools.islice(stream, ADDS):
            buffer.add(step)
        index, batch = sample()
        jax.block_until_ready(batch)
        buffer.update_priorities(index, errors)

    result = from_python(cycle, nbytes / 1e6)
    result.run(20)
    return result


def speed_cell(steps: jrp.Step, capacity: int) -> dict[str, Contender]:
    """Cycles of 4 adds, a prioritized batch of 32 stacks over 3 steps, and new priorities."""
    singles = [part(steps, t) for t in range(len(steps.reward))]

    def ours(**options: Any) -> Contender:
        buffer = jrp.Buffer(singles[0], capacity, priority=jrp.Priority(ALPHA), **options)
        for block in blocks_of(steps, capacity):
            buffer.extend(block)

        def sample() -> tuple[Any, Any]:
            batch = buffer.sample(BATCH_SIZE, VIEW, beta=BETA)
            return batch.index, (batch.obs, batch.next_obs)

        return contender(buffer, sample, singles, buffer.nbytes + buffer.offloaded_nbytes)

    def peer() -> Contender:
        buffer = Lz4Buffer(capacity)
        for step in itertools.islice(itertools.cycle(singles), capacity):
            buffer.add(step)
        nbytes = sys.getsizeof(buffer.frames) + sum(map(sys.getsizeof, buffer.frames))
        return contender(buffer, buffer.sample, singles, nbytes)

    return {
        "plain": ours(mean_episode_length=50),
        "compressed": ours(offload=jrp.Compressed()),
        "lz4": peer(),
    }


def disk_cell(sizes: Sizes, folder: str | None) -> str:
    """The limit counts all that the process allocates, but not the system's cache of files."""
    resource.setrlimit(resource.RLIMIT_DATA, (sizes.memory_limit, sizes.memory_limit))
    steps, view = play(NOISE, BLOCK, (64, 64, 3)), jrp.Sequences(64)
    capacity, times = -(-sizes.disk_bytes // steps.obs[0].nbytes), [time.perf_counter()]
    with tempfile.TemporaryDirectory(dir=folder) as root:
        offload, path, key = jrp.OnDisk(f"{root}/frames"), f"{root}/buffer.npz", jax.random.key(0)
        with jrp.Buffer(part(steps, 0), capacity, offload=offload) as buffer:
            for block in blocks_of(steps, capacity):
                buffer.extend(block)
            held, before = buffer.offloaded_nbytes, buffer.sample(16, view, key=key)
            times.append(time.perf_counter())
            draw = from_python(lambda _: buffer.sample(16, view), 0)
            milliseconds = np.median(race({"draw": draw}, rounds=11)["draw"]) / 1000
            times.append(time.perf_counter())
            buffer.save(path)
            times.append(time.perf_counter())
        with jrp.Buffer.load(path, offload=offload) as buffer:
            times.append(time.perf_counter())
            assert is_same(before, buffer.sample(16, view, key=key))
    filling, _, saving, loading = np.diff(times)
    return (
        f"{held / 1e9:.1f} GB on disk under a limit of {sizes.memory_limit / 1e9:.2f} GB: fills in "
        f"{filling:.0f} s, draws 16 x 64 in {milliseconds:.0f} ms, saves in {saving:.0f} s, loads "
        f"in {loading:.0f} s"
    )


def is_same(a: Any, b: Any) -> bool:
    pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
    return all(np.asarray(x).tobytes() == np.asarray(y).tobytes() for x, y in pairs)


def sameness_cell(steps: jrp.Step, tiny: bool) -> str:
    """Compares prioritized batches under image goals with those of a plain buffer."""
    goal = np.broadcast_to(steps.obs[0], steps.obs.shape)
    obs, next_obs = (
        {"achieved_goal": x, "desired_goal": goal} for x in (steps.obs, steps.next_obs)
    )
    steps = steps.replace(obs=obs, next_obs=next_obs)
    hindsight = jrp.Hindsight(lambda achieved, goal, _: (achieved == goal).mean())
    draws: list[dict[str, Any]] = [
        {"view": VIEW, "hindsight": hindsight},
        {"view": jrp.Sequences(16, frame_stack=2), "hindsight": hindsight},
        {"view": jrp.Sequences(16, "cross"), "prioritized": False},
        {"view": jrp.Episodes(16), "prioritized": False, "hindsight": hindsight},
    ][: 1 if tiny else None]

    def batches(offload: Any) -> Iterator[Any]:
        capacity = len(steps.reward) // 2
        with jrp.Buffer(part(steps, 0), capacity, priority=jrp.Priority(), offload=offload) as b:
            b.extend(steps)
            for draw in draws * 3:
                yield (batch := b.sample(8, **draw))
                b.update_priorities(batch.index, np.arange(8.0))

    with tempfile.TemporaryDirectory() as folder:
        offloads = [None, jrp.OnDisk(folder), jrp.Compressed()][: 2 if tiny else None]
        plain, *others = (list(batches(offload)) for offload in offloads)
    assert all(is_same(plain, other) for other in others)
    return f"the same, bit for bit, in {len(plain)} batches of {len(draws)} views"


def report(args: argparse.Namespace, pool: concurrent.futures.Executor) -> None:
    sizes, games = (TINY, GAMES[:1]) if args.tiny else (Sizes(), [*args.games, NOISE])
    # Each of these has a process of its own, whose memory it measures or limits.
    cells = list(pool.map(memory_cell, games, itertools.repeat(sizes)))
    on_disk = pool.submit(disk_cell, sizes, args.folder).result()
    print("| Frames | MB per million | Plain, µs | Compressed, µs | lz4, µs | ", end="")
    print("Time over plain | Speed-up over lz4 | Memory over lz4 |\n" + "|---" * 8 + "|")
    rows = {}
    for game, (steps, megabytes) in zip(games, cells, strict=True):
        contenders = speed_cell(steps, sizes.speed_capacity)
        times = race(contenders, args.rounds)
        ratios = [times["compressed"] / times["plain"], times["lz4"] / times["compressed"]]
        share = contenders["compressed"].megabytes / contenders["lz4"].megabytes
        rows[game] = [megabytes, *map(np.median, [*times.values(), *ratios]), share]
        figures = [f"{x:.0f}" for x in rows[game][:4]] + [f"{x:.2f}" for x in rows[game][4:]]
        print(f"| {game} | {' | '.join(figures)} |", flush=True)
        del contenders
    noise = rows.pop(NOISE, [np.nan])[0] / cells[-1][0].obs[0].nbytes
    megabytes, *_, slowdown, speed_up, share = np.median(list(rows.values()), axis=0)
    print(
        "\n| On the median game | Result |\n|---|---|\n"
        f"| Memory for a million frames | {megabytes:.0f} MB; on noise {noise:.3f}x their size |\n"
        f"| A cycle, compressed | {slowdown:.2f}x the time uncompressed |\n"
        f"| Beside lz4 frames in a list | {speed_up:.2f}x its speed, in {share:.2f}x its memory |\n"
        f"| Larger than memory | {on_disk} |\n"
        f"| Batches with and without offload | {sameness_cell(cells[0][0], args.tiny)} |"
    )


def main() -> None:
    parser = command.parser(__doc__, rounds=21)
    parser.add_argument("--games", nargs="+", default=GAMES)
    parser.add_argument("--folder", help="on a disk with 9 GB free; by default the temporary one")
    args = command.parse(parser)
    print(f"{machine()}\n")
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(2, context, max_tasks_per_child=1) as pool:
        report(args, pool)


if __name__ == "__main__":
    main()
