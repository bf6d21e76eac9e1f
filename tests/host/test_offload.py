"""A `Buffer` that offloads its frames, against one that does not."""

import copy
import errno
import gc
import itertools
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
import time
import weakref

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jaxreplay as jrp
from jaxreplay._src.host import program
from jaxreplay._src.host.offload import frames, shelf
from jaxreplay.gymnasium import Recorder

slow = pytest.mark.slow
KEY = jax.random.key(0)
PIXELS = 1000
HINDSIGHT = jrp.Hindsight(
    lambda achieved, goal, step: jnp.full_like(step.reward, (achieved == goal).mean()),
    lambda achieved, goal, step: jnp.full_like(step.terminated, (achieved == goal).all()),
)


@jrp.settings
class Around(jrp.View):
    def read(self, reader):
        return reader.obs(jnp.arange(-2, 3)), reader.step(1)


DRAWS = [
    {"view": jrp.Transitions(3, 0.5, frame_stack=2), "beta": 0.5, "hindsight": HINDSIGHT},
    {"view": jrp.Transitions(frame_stack=3, padding="edge"), "newest": 6},
    {"view": jrp.Sequences(3, frame_stack=2), "hindsight": HINDSIGHT},
    {"view": jrp.Sequences(2, "inside"), "prioritized": False},
    {"view": jrp.Sequences(4, "cross"), "prioritized": False},
    {"view": jrp.Episodes(4), "prioritized": False},
    {"view": Around()},
]


@pytest.fixture(params=["compressed", "on disk"])
def offload(request, tmp_path):
    return jrp.Compressed() if request.param == "compressed" else jrp.OnDisk(tmp_path / "frames")


def same(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        assert np.asarray(x).tobytes() == np.asarray(y).tobytes()


def file_of(buffer, tmp_path):
    buffer.save(tmp_path / "buffer.npz")
    with np.load(tmp_path / "buffer.npz") as arrays:
        return dict(arrays)


def frame(t):
    return np.full(PIXELS // 4, t, np.int32)


def step(t):
    return jrp.Step(frame(t), t, 0.0, frame(t + 1), False, False)


def counting(offload, steps=3, capacity=8, **options):
    buffer = jrp.Buffer(step(0), capacity, offload=offload, **options)
    for t in range(steps):
        buffer.add(step(t))
    return buffer


def check_counts(batch):
    """Each row of `counting` has the frames of its action."""
    action = np.asarray(batch.action)[..., None]
    assert (np.asarray(batch.obs) == action).all()
    assert (np.asarray(batch.next_obs) == action + 1).all()


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def history(rng):
    """One env's steps, with flags per agent, unflagged resets of each leaf, and rounding."""

    def observe():
        image = rng.integers(0, 2, (2, 1), np.uint8).repeat(PIXELS // 2, 1)
        depth, joint = (rng.random(size, np.float32) for size in (PIXELS // 4, 2))
        return {"achieved_goal": image, "depth": depth, "desired_goal": image[::-1], "joint": joint}

    obs = observe()
    while True:
        next_obs, terminated = observe(), rng.random(2) < 0.3
        yield jrp.Step(obs, 0, rng.random(2, np.float32), next_obs, terminated, rng.random() < 0.1)
        obs, event = dict(next_obs), rng.random()
        if event < 0.3:
            obs["depth"] = np.nextafter(obs["depth"], np.float32(2))
        if 0.2 < event < 0.45:
            name = rng.choice(list(obs))
            obs[name] = observe()[name]


def random_writes(rng, envs, kinds):
    sources = [history(rng) for _ in range(envs)]

    def masked_step():
        mask = rng.random(envs) < 0.8
        steps = [next(s if m else history(rng)) for s, m in zip(sources, mask, strict=True)]
        return stack(steps), mask

    while True:
        kind = rng.choice(kinds)
        steps, mask = (
            stack([masked_step() for _ in range(rng.choice([2, 9]))])
            if kind == "extend"
            else masked_step()
        )
        errors = {"errors": rng.random(mask.shape)} if kind == "errors" else {}
        if kind == "end_episode":
            yield "add", (steps,), {"mask": mask}
            yield kind, (), {"mask": rng.random(envs) < 0.5}
        else:
            yield kind.replace("errors", "add"), (steps,), {"mask": mask, **errors}


def compare_histories(offload, seed, draw, kinds, turns, capacity=12, **options):
    rng = np.random.default_rng(seed)
    example, writes = next(history(rng)), random_writes(rng, 2, kinds)
    buffers = [
        jrp.Buffer(example, capacity, num_envs=2, offload=where, **options)
        for where in (None, offload)
    ]
    for turn in range(turns):
        name, arguments, settings = next(writes)
        for buffer in buffers:
            getattr(buffer, name)(*arguments, **settings)
        if turn > 20 and turn % 3 == 0:
            batches, errors = [buffer.sample(4, **draw) for buffer in buffers], rng.random(4)
            same(*batches)
            for buffer in buffers:
                buffer.update_priorities(batches[0].index, errors)
    return buffers, writes


@pytest.mark.slow
def test_a_random_history_gives_the_same_batches():
    draw = {"view": jrp.Transitions(frame_stack=2)}
    buffers, _ = compare_histories(jrp.Compressed(), 0, draw, ["add"], turns=90)
    assert buffers[1].offloaded_nbytes < 12 * 2 * 3 * PIXELS


@slow
@pytest.mark.filterwarnings("ignore::jaxreplay.DiagnosisWarning")
def test_every_view_reader_and_file_is_the_same(offload, tmp_path, monkeypatch):
    seed, length = (1, None) if offload == jrp.Compressed() else (2, 6)
    options = {"capacity": 24, "mean_episode_length": length, "priority": jrp.Priority()}
    monkeypatch.setattr(frames, "_MIN_CHUNKS_PER_ENV", 3)
    kinds = ["add", "add", "errors", "extend", "end_episode"]
    buffers, writes = compare_histories(offload, seed, DRAWS[0], kinds, 120, **options)

    def read(buffer):
        with buffer.borrow() as state:
            index = jrp.locate(state, np.arange(-2, 14), 1)
            goals = jrp.sample_goals(state, KEY, index, jrp.goals.Future())
            found = jrp.get(state, index), goals, jrp.read_episode(state, index[1])
            drawn = [jrp.sample(state, KEY, 32, **draw) for draw in DRAWS[1 + seed % 2 :: 2]]
        findings = [np.array(finding.count) for finding in jrp.diagnose(buffer)]
        return found, drawn, findings, buffer.since(None, 13)

    same(*map(read, buffers))
    same(*(file_of(buffer, tmp_path) for buffer in buffers))
    same(
        file_of(buffers[0], tmp_path),
        file_of(jrp.Buffer.from_state(buffers[1].snapshot()), tmp_path),
    )
    assert "offloaded" in buffers[1]._repr_html_()

    buffers[1].close()
    kinds[:] = ["add"]  # Each other kind of write would compile anew.
    buffers[1] = jrp.Buffer.load(tmp_path / "buffer.npz", offload=offload)
    for name, arguments, settings in itertools.islice(writes, 30):
        for buffer in buffers:
            getattr(buffer, name)(*arguments, **settings)
        same(*(file_of(buffer, tmp_path) for buffer in buffers))


@slow
def test_frames_of_every_dtype_come_back_bit_for_bit(x64):
    rng = np.random.default_rng(0)
    dtypes = ["bool", "int8", "float16", jnp.bfloat16, "complex64"] + ["float64"] * x64
    obs, next_obs = ([rng.uniform(0, 3, (40, 25)).astype(d).T for d in dtypes] for _ in range(2))
    added = jrp.Step(obs, 0, 0.0, next_obs, False, False)
    with jrp.Buffer(added, 4, offload=jrp.Compressed()) as buffer:
        buffer.add(added)
        buffer.add(jax.tree.map(jnp.asarray, added))
        assert buffer.nbytes < PIXELS
        for batch in (buffer.sample(()), jrp.sample(buffer.snapshot(), KEY, ())):
            same((batch.obs, batch.next_obs), (obs, next_obs))


@slow
def test_room_follows_what_is_held_while_batches_are_drawn_ahead(offload, monkeypatch):
    read = shelf.Shelf.read
    monkeypatch.setattr(shelf.Shelf, "read", lambda *args: time.sleep(0.002) or read(*args))
    buffer = counting(offload, steps=1, capacity=256)
    batches, sizes = buffer.batches(8, ahead=1), []
    for t in range(1, 4000):
        buffer.add(step(t))
        if t % 40 == 0:
            check_counts(next(batches))
            sizes.append(buffer.offloaded_nbytes)
    assert max(sizes) <= 1.05 * 256 * PIXELS
    assert buffer.snapshot().unflagged_resets == 0


@slow
def test_numbers_may_wrap():
    buffer = counting(jrp.Compressed(), steps=0)
    buffer._store.frames._tails[0] = frames._Tail(frames=2**31 - 4)
    for t in range(20):
        buffer.add(step(t))
        check_counts(buffer.sample(16))
    assert buffer.snapshot().unflagged_resets == 0


@slow
def test_calls_run_in_place_and_apply_may_resize(monkeypatch):
    uses = []
    monkeypatch.setattr(program, "_try_memory", lambda use, _: uses.append(use))
    buffer = counting(jrp.Compressed(), capacity=2**18, priority=jrp.Priority())

    def train(state, key):
        batch = jrp.sample(state, key, 4, jrp.Transitions(3, 0.5, frame_stack=2))
        return jrp.update_priorities(state, batch.index, batch.obs.mean((1, 2))), None

    buffer.apply(train)
    check_counts(buffer.sample(4))
    assert len(uses) == 2
    assert max(use.temp_size_in_bytes for use in uses) < 2**17
    with pytest.warns(UserWarning, match="has a callback"):
        buffer.apply(lambda s, key: (s, jax.debug.callback(len, jrp.sample(s, key, 2).obs)))
    buffer.apply(lambda state, key: (jrp.resize(state, 4), None))
    for t in range(3, 20):
        buffer.add(step(t))
    check_counts(buffer.sample(4))
    assert len(buffer._store.frames.shelves[0]._chunks) == 1


def test_a_failed_read_raises_and_leaves_the_buffer_whole(monkeypatch):
    buffer = counting(jrp.Compressed())
    batches = buffer.batches(4, ahead=1)

    def read_only(state, key):
        batch = jrp.sample(state, key, 4)
        return jrp.update_rewards(state, batch.index, batch.obs[:, 0]), None

    with monkeypatch.context() as patch:
        patch.setattr(shelf.Shelf, "read", lambda *_: 1 / 0)
        for draw in (batches.__next__, lambda: buffer.sample(4), lambda: buffer.apply(read_only)):
            with pytest.raises(OSError, match="could not be read"):
                draw()
    check_counts(buffer.sample(4))
    check_counts(next(batches))


def test_a_full_disk_raises_at_the_write(tmp_path, monkeypatch):
    buffer, pwrite, room = counting(jrp.OnDisk(tmp_path), capacity=16), os.pwrite, [2500]

    def filling(descriptor, data, offset):
        if not room[0]:
            raise OSError(errno.ENOSPC, "No space left on device")
        written = pwrite(descriptor, data[: room[0]], offset)
        room[0] -= written
        return written

    held = buffer.offloaded_nbytes
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", filling)
        with pytest.raises(OSError, match="nothing of this call was added") as caught:
            buffer.extend(stack([step(t + 50) for t in range(5)]))
    assert (caught.value.errno, buffer.offloaded_nbytes) == (errno.ENOSPC, held)
    buffer.add(step(3))
    batch = buffer.sample(32, jrp.Transitions())
    check_counts(batch)
    assert (len(buffer), "unflagged_resets=0" in repr(buffer)) == (4, True)


@slow
def test_a_real_limit_on_the_file_raises_at_the_write(tmp_path):
    buffer, limits = (
        counting(jrp.OnDisk(tmp_path), 0, 64),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (20 * PIXELS, limits[1]))
    try:
        with pytest.raises(OSError, match="could not be written"):
            list(map(buffer.add, map(step, range(64))))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    for t in range(len(buffer), 100):
        buffer.add(step(t))
    check_counts(buffer.sample(256))
    assert buffer.snapshot().unflagged_resets == 0


def test_a_folder_serves_one_buffer_and_is_left_alone(tmp_path):
    offload = jrp.OnDisk(tmp_path)
    with pytest.raises(ValueError, match="capacity"):
        counting(offload, capacity=0)
    with counting(offload) as buffer:
        with pytest.raises(FileExistsError, match="Another buffer"):
            counting(offload)
        with pytest.raises(TypeError, match="Use save"):
            copy.deepcopy(buffer)
    for call in (lambda: buffer.add(step(3)), lambda: buffer.sample(1), buffer.__len__):
        with pytest.raises(ValueError, match="is closed"):
            call()
    assert (repr(buffer), buffer.offloaded_nbytes, os.listdir(tmp_path)) == (
        "Buffer(closed)",
        0,
        [],
    )
    dropped = counting(offload)
    # A forked env worker has such copies of the descriptors.
    inherited = os.dup(dropped._store._folder._descriptor)
    kept = weakref.ref(dropped._store.frames)
    del dropped
    gc.collect()
    assert kept() is None
    counting(offload).close()
    os.close(inherited)
    (tmp_path / "notes").write_text("mine")
    for folder in (tmp_path, tmp_path / "notes"):
        with pytest.raises(FileExistsError, match="holds files"):
            counting(jrp.OnDisk(folder))
    assert (tmp_path / "notes").read_text() == "mine"


def test_what_cannot_work_is_refused(tmp_path):
    with pytest.raises(TypeError, match="path of a folder"):
        jrp.OnDisk(None)
    image = np.zeros((4000, 4000), np.uint8)
    example = jrp.Step(image, 0, 0.0, image, False, False)
    with pytest.raises(MemoryError, match="Use save"):
        jrp.Buffer(example, 10**6, offload=jrp.Compressed()).snapshot()
    sharding = NamedSharding(jax.make_mesh((2,), ("data",)), PartitionSpec("data"))
    with pytest.raises(ValueError, match="batch_sharding"):
        counting(jrp.Compressed(), num_envs=2, sharding=sharding)
    with pytest.raises(ValueError, match="plain items"):
        jrp.Buffer(frame(0), 8, offload=jrp.Compressed())
    with pytest.raises(TypeError, match="offload must be"):
        counting(jrp.Compressed)
    buffer = counting(jrp.Compressed(), steps=0)
    with pytest.raises(ValueError, match="outside apply"):
        buffer.apply(lambda state, key: (jrp.add(state, step(3)), None))
    with pytest.raises(ValueError, match="would outlive"):
        buffer.apply(lambda state, key: (state, [state]))
    with buffer.borrow() as state:
        with pytest.raises(ValueError, match="only its Buffer"):
            jrp.add(state, step(3), donate=True)
        with pytest.raises(TypeError, match="would lack them"):
            pickle.dumps(state)
        with pytest.raises(TypeError, match="would lack them"):
            ocp.PyTreeCheckpointer().save(tmp_path / "1", {"buffer": state})
    buffer.close()
    with pytest.raises(ValueError, match="outlived"):
        jrp.sample(state, KEY, 2)
    assert "closed" in state._repr_html_()


@slow
def test_a_copy_of_a_borrowed_state_never_gives_other_frames(offload):
    buffer = counting(offload)
    with buffer.borrow() as state:
        kept = jax.tree.map(jnp.copy, state)
    check_counts(jrp.sample(kept, KEY, 4))
    for t in range(3, 30):
        buffer.add(step(t))
    with pytest.raises(Exception, match="outlived"):
        jax.block_until_ready(jrp.sample(kept, KEY, 4))
    check_counts(buffer.sample(4))


@slow
def test_a_pickled_buffer_goes_on_compressed_and_small_leaves_stay():
    buffer = counting(jrp.Compressed())
    twin = pickle.loads(pickle.dumps(buffer))
    same(buffer.sample(4), twin.sample(4))
    assert twin.offloaded_nbytes > 0
    small = jrp.Buffer(jrp.Step(0.0, 0, 0.0, 0.0, False, False), 4, offload=jrp.Compressed())
    small.add(jrp.Step(1.0, 0, 0.0, 2.0, False, False))
    assert (small.sample(()).next_obs, small.offloaded_nbytes) == (2, 0)


@slow
def test_threads_and_interrupts_lose_nothing(offload):
    buffer, stop, failures = counting(offload, capacity=64), threading.Event(), []

    def learn():
        try:
            for batch in buffer.batches(8):
                check_counts(batch)
                check_counts(buffer.sample(8))
                if stop.is_set():
                    return
        except Exception as error:
            failures.append(error)

    armed = [False]

    def interrupt(*_):
        if armed[0]:
            armed[0] = False
            raise KeyboardInterrupt

    def written():
        with buffer.borrow() as state:
            return int(state.cursor.serial[0])

    learner, handler = threading.Thread(target=learn), signal.signal(signal.SIGALRM, interrupt)
    learner.start()
    try:
        for delay in np.random.default_rng(0).uniform(1e-5, 1e-3, 300):
            t = written()
            try:
                armed[0] = True
                signal.setitimer(signal.ITIMER_REAL, delay)
                while True:
                    buffer.add(step(t))
                    t += 1
            except KeyboardInterrupt:
                pass
    finally:
        stop.set()
        learner.join()
        signal.signal(signal.SIGALRM, handler)
    assert not failures
    check_counts(buffer.sample(8))
    assert buffer.snapshot().unflagged_resets == 0


@slow
def test_a_process_may_end_during_a_draw(tmp_path):
    script = f"""
import numpy as np, jaxreplay as jrp
frame = np.zeros(1000, np.uint8)
step = jrp.Step(frame, 0, 0.0, frame, False, False)
buffer = jrp.Buffer(step, 8, offload=jrp.OnDisk({str(tmp_path)!r}))
buffer.add(step)
batches = buffer.batches(100_000)
next(batches)
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=100)
    assert (ended.returncode, ended.stderr, os.listdir(tmp_path)) == (0, b"", [])


@slow
def test_a_recorder_offloads_and_resumes(offload, tmp_path):
    def pixels():
        space = gymnasium.spaces.Box(-np.inf, np.inf, (PIXELS // 4 + 2,), np.float32)
        env = gymnasium.make("CartPole-v1")
        return gymnasium.wrappers.TransformObservation(env, lambda x: x.repeat(63), space)

    envs = [
        Recorder(gymnasium.vector.SyncVectorEnv([pixels] * 2), 40, offload=where)
        for where in (None, offload)
    ]
    files = []
    for env in envs:
        env.reset(seed=0)
        for t in range(90):
            env.step(np.array([1, t % 2]))
            if t == 30:
                earlier = env.snapshot()
            if t == 40:
                env.state = jrp.end_episode(env.state)
            if t == 10:
                backup = jax.tree.map(jnp.copy, env.state)
            if t == 14:
                jrp.end_episode(env.state, donate=True)
                env.state = backup
            if t == 35:
                files.append(file_of(env.buffer, tmp_path))
            if t == 80:
                env.state = earlier
        env.close()
    same(*files)
    same(*(file_of(env.buffer, tmp_path) for env in envs))
    assert envs[1].buffer.nbytes < 4 * PIXELS
