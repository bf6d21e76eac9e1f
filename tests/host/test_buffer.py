"""A `Buffer` against the pure functions, on one thread."""

import copy
import dataclasses
import gc
import itertools
import pickle
import random
import threading
import weakref

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, ONE_STEP, random_steps, read_all, scalar_step, stack
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from matplotlib import pyplot as plt

import jaxreplay as jrp
from jaxreplay._src.host import keeper, program

HINDSIGHT = jrp.Hindsight(lambda achieved, goal, _: achieved == goal)


def nth_key(n, seed=0):
    return jax.random.fold_in(jax.random.key(seed), n)


def over_two(axis_type):
    mesh = jax.make_mesh((2,), ("data",), (axis_type,), devices=jax.devices("cpu"))
    return NamedSharding(mesh, P("data"))


def same(a, b):
    """Up to the rounding of weights, which XLA may compute differently in another program."""
    chex.assert_trees_all_equal_shapes_and_dtypes(a, b)
    chex.assert_trees_all_close(jax.device_get(a), jax.device_get(b), rtol=1e-6)


def counting(steps=3, capacity=8, **options):
    buffer = jrp.Buffer(scalar_step(), capacity, **options)
    for t in range(steps):
        buffer.add(scalar_step(t))
    return buffer


def held(buffer):
    return read_all(buffer.snapshot()).obs.tolist()


@pytest.fixture
def compiled(monkeypatch):
    """The memory analysis of each program that a buffer compiles."""
    analyses = []
    monkeypatch.setattr(program, "_try_memory", lambda use, _: analyses.append(use))
    return analyses


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "draw"),
    [
        (
            lambda: {"priority": jrp.Priority(), "mean_episode_length": 4},
            {"view": jrp.Transitions(2, 0.5), "beta": 0.5, "hindsight": HINDSIGHT},
        ),
        (lambda: {"priority": jrp.Priority(), "sharding": over_two(AxisType.Explicit)}, {}),
    ],
    ids=["all features", "sharded"],
)
def test_random_histories_equal_the_pure_calls(options, draw, monkeypatch):
    monkeypatch.setattr(keeper, "_HOST_TAPE_BYTES", 500)
    for seed in range(3):
        rng, sources = random.Random(seed), [random_steps(seed + env, 0.2) for env in (0, 9)]
        example, settings = jrp.Step(**next(random_steps(0, 0))), options() | {"num_envs": 2}
        buffer = jrp.Buffer(example, 12, seed=seed, **settings)
        state, draws, batch = jrp.init(example, 12, **settings), itertools.count(), None
        for turn in range(80):
            kinds = ["add", "add", "extend", "end_episode", "priorities", "extras", "sample"]
            # Each kind of write compiles once, so all come before the second draw.
            kind = ["add", "sample", *kinds][turn] if turn < 9 else rng.choice(kinds)
            mask = np.array([turn == 0 or rng.random() < 0.7 for _ in range(2)])
            steps = [stack([jrp.Step(**next(source)) for source in sources]) for _ in range(3)]
            if kind == "sample":
                batch = buffer.sample(4, **draw)
                same(batch, jrp.sample(state, nth_key(next(draws), seed), 4, **draw))
                assert len(buffer) == jrp.size(state)
                continue
            length, numbers = rng.choice([2, 3]), np.array([rng.random() for _ in range(4)])
            name, *arguments, mask = {
                "add": ("add", steps[0], mask if seed else None),
                "extend": ("extend", stack(steps[:length]), np.tile(mask, (length, 1))),
                "end_episode": ("end_episode", mask),
                "priorities": ("update_priorities", batch and batch.index, 9 * numbers, None),
                "extras": ("update_extras", batch and batch.index, {"coin": numbers < 0.5}, None),
            }[kind]
            getattr(buffer, name)(*arguments, mask=mask)
            state = getattr(jrp, name)(state, *arguments, mask=mask)
        everything = jrp.locate(state, np.arange(6)[:, None], np.arange(2))
        same(jrp.get(buffer.snapshot(), everything), jrp.get(state, everything))
        assert buffer.snapshot().unflagged_resets == state.unflagged_resets


@pytest.mark.parametrize("pixels", [3, 4001], ids=["mostly words", "mostly bytes"])
@pytest.mark.slow
def test_items_of_every_dtype_come_back_bit_for_bit(pixels, x64):
    rng = np.random.default_rng(0)
    dtypes = ["bool", "int8", "float16", jnp.bfloat16, "uint32", "float32", "complex64"]
    item = [rng.uniform(0, 3, (3, 5)).astype(dtype).T for dtype in dtypes + ["int64"] * x64]
    item += [rng.integers(0, 255, pixels, np.uint8), np.zeros((0, 2), "f"), np.float32("nan")]
    buffer = jrp.Buffer(item, 4)
    buffer.add(item)
    for given, drawn in zip(item, buffer.sample(()).data, strict=True):
        assert (drawn.dtype, drawn.shape) == (given.dtype, given.shape)
        assert np.asarray(drawn).tobytes() == given.tobytes()


def test_items_that_numpy_cannot_hold_go_in_at_once():
    item = {"key": KEY, "nibble": jnp.int4(3), "x": np.ones(2, "f")}
    buffer = jrp.Buffer(item, 4)
    buffer.add(item)
    item["x"][:] = 7
    drawn = buffer.sample(()).data
    assert (drawn["key"] == KEY, drawn["nibble"], drawn["x"].tolist()) == (True, 3, [1, 1])


def test_a_big_endian_example_is_stored_as_any_other():
    row = np.array([1.5, 2], ">f8")
    buffer = jrp.Buffer(row, 2)
    buffer.add(row)
    data = buffer.sample(()).data
    assert (data.tolist(), data.dtype) == ([1.5, 2], np.float32)


def test_arrays_may_be_reused_and_long_blocks_keep_their_place():
    item, buffer = np.zeros(1, np.int32), jrp.Buffer(np.zeros(1, np.int32), 2000)
    for item[0] in (1, 2):
        buffer.add(item)
    buffer.extend(np.arange(3, 1504)[:, None])
    buffer.extend(np.zeros((0, 1), int))
    buffer.add(jnp.array([1504]))
    assert read_all(buffer.snapshot(), jrp.Items()).data.ravel().tolist() == list(range(1, 1505))


def test_apply_consumes_no_borrowed_state_and_keeps_no_result():
    def total(state, key, other):
        return state, jrp.size(state) + jrp.size(other)

    buffer, other = counting(), counting(2)
    for lender, donate in ((other, True), (buffer, False)):
        with lender.borrow() as state, pytest.raises(ValueError, match="only lent"):
            buffer.apply(total, state, donate=donate)
    snapshot = other.snapshot()
    result = buffer.apply(total, snapshot, donate=True)
    assert (result, held(buffer), held(other)) == (5, [0, 1, 2], [0, 1])
    reference = weakref.ref(result)
    del result
    assert reference() is None
    snapshot.cursor.size.delete()
    with pytest.raises(ValueError, match="donated to an earlier call"):
        buffer.apply(total, snapshot)


@pytest.mark.slow
def test_huge_writes_keep_their_place_and_their_arrays_may_be_reused():
    item = np.zeros((2, 2**20), np.uint8)
    buffer = jrp.Buffer(jrp.Step(item[0], 0, 0.0, item[0], False, False), 16, num_envs=2)
    zeros, no = np.zeros(2, np.int32), np.zeros(2, bool)
    for t in range(4):
        item[:] = t
        step = jrp.Step(item, zeros, zeros, item + 1, no, no)
        if t == 2:
            buffer.end_episode()
            buffer.extend(stack([step] * 2), mask=np.zeros((2, 2), bool))
            buffer.extend(jax.tree.map(lambda leaf: leaf[None], step))
        else:
            buffer.add(step, mask=[True, t > 0])
    item[:] = 99
    state = buffer.snapshot()
    rows = jrp.get(state, jrp.locate(state, np.arange(4), 0))
    assert (buffer.env_sizes.tolist(), int(state.unflagged_resets)) == ([4, 3], 0)
    assert (np.asarray(rows.obs).T == [0, 1, 2, 3]).all()
    assert rows.truncated.tolist() == [False, True, False, False]


@pytest.mark.slow
def test_one_program_serves_any_number_of_waiting_steps_in_place(compiled):
    example = jrp.Step(np.zeros(9), 0, 0.0, np.zeros(9), False, False, extras=0.0)
    buffer = jrp.Buffer(example, 2**20, priority=jrp.Priority(), mean_episode_length=50)
    buffer.add(example)
    buffer.end_episode()
    index = jrp.Index(np.int32([0]), np.uint32([1]), np.uint32([0]))
    buffer.update_priorities(index, [1.0])
    buffer.update_extras(index, [1.0])
    for waiting in (1, 0, 2, 50):
        for _ in range(waiting):
            buffer.add(example)
        buffer.sample(4, beta=1 / (1 + waiting))
    (use,) = compiled
    assert use.alias_size_in_bytes >= buffer.nbytes > 200 * use.temp_size_in_bytes


@pytest.mark.slow
def test_apply_may_return_a_state_without_priorities():
    buffer = jrp.Buffer(0, 10, priority=jrp.Priority())
    buffer.add(7)
    buffer.update_priorities(buffer.sample(2).index, np.ones(2, np.float32))
    buffer.apply(lambda state, key: (jrp.add(jrp.init_items(0, 10), 8), None))
    buffer.add(9)
    assert read_all(buffer.snapshot(), jrp.Items()).data.tolist() == [8, 9]


@pytest.mark.slow
def test_clearing_jaxs_caches_frees_an_applied_function():
    def function(state, key):
        return state, None

    jrp.Buffer(0, 10).apply(function)
    reference = weakref.ref(function)
    del function
    jax.clear_caches()
    gc.collect()
    assert reference() is None


def test_more_kinds_of_write_than_are_kept_stop_compiling(monkeypatch):
    monkeypatch.setattr(keeper, "_MAX_FORMATS", 3)
    buffer, programs = jrp.Buffer(0, 8), []
    for t in range(6):
        buffer.add(t)
        size = t % 3 + 1
        index = jrp.Index(*(np.full(size, x, d) for x, d in [(0, "i"), (t + 1, "I"), (0, "I")]))
        buffer.update_extras(index, np.full(size, 10 + t))
        assert len(buffer) == jrp.size(buffer.snapshot()) == t + 1
        programs.append(len(buffer._keeper._programs))
    assert programs[2] == programs[-1]
    assert read_all(buffer.snapshot(), jrp.Items()).data.tolist() == list(range(10, 16))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda b: b.add(scalar_step(0.5)), TypeError, "step.obs is stored as int32"),
        (lambda b: b.add(scalar_step(2**40)), ValueError, "cannot hold 1099511627776"),
        (lambda b: b.add(scalar_step(reward=1e300)), ValueError, "cannot hold 1e"),
        (lambda b: b.add(scalar_step(terminated=2)), ValueError, "Use 0 or 1"),
        (lambda b: b.add(scalar_step(np.zeros(2, "i"))), ValueError, r"must have shape \(\)"),
        (lambda b: b.add(scalar_step(), mask=[True]), ValueError, "mask must have shape"),
        (lambda b: b.extend(scalar_step()), ValueError, "Use add for a single step"),
        (lambda b: b.update_priorities(0, 1.0), TypeError, "index must be of type Index"),
        (lambda b: b.update_priorities(jrp.Index(*np.ones(3)), 1), TypeError, "hold integers"),
        (lambda b: b.sample(2, n_steps=3), TypeError, "no option n_steps"),
        (lambda b: b.can_sample(ONE_STEP), TypeError, "minimum must be a number"),
        (lambda b: b.sample(0), ValueError, "batch_size must be at least 1"),
        (lambda b: b.sample(2, beta=2), ValueError, "beta must be between"),
        (lambda b: b.sample(2, key=0), TypeError, "key must be one PRNG key"),
        (lambda b: b.batches(2, ahead=0), ValueError, "ahead must be at least 1"),
        (lambda b: b.sample(9, replace=False), ValueError, "3 of the 3 held are eligible"),
        (lambda b: jax.jit(lambda x: b.add(scalar_step(x)))(1), TypeError, "Buffer.apply"),
        (lambda b: jax.jit(lambda: b.sample(2))(), TypeError, "Buffer.apply"),
        (lambda b: b.apply(lambda state, key: state), TypeError, r"return \(state, result\)"),
        (lambda b: b.apply(lambda state, key: (key, state)), TypeError, "first result"),
        (lambda b: b.apply(lambda *_: (jrp.init_items(0, 8), 0)), ValueError, "this buffer's"),
        (lambda b: b.apply(lambda *_: 1 / 0), ZeroDivisionError, None),
        (lambda b: jrp.sample(b, KEY, 2), TypeError, "A Buffer has methods of its own"),
    ],
)
@pytest.mark.slow
def test_a_bad_call_raises_and_changes_nothing(call, error, message):
    buffer = counting()
    with pytest.raises(error, match=message):
        call(buffer)
    buffer.add(scalar_step(3))
    assert held(buffer) == [0, 1, 2, 3]


def fail(_):
    raise RuntimeError("in the learner")


@pytest.mark.slow
def test_a_failure_in_compiled_code_loses_nothing():
    def failing(x):
        return jax.pure_callback(fail, jax.ShapeDtypeStruct((), jnp.float32), x)

    def outer_products(state, key, x):
        return state, x[:, None, None] * x[None, :, None] * x[None, None]

    def misprint(state, key):
        return state, jax.debug.print("{:.2f}", jnp.ones(2))

    buffer = counting(priority=jrp.Priority())
    with pytest.warns(match="has a callback"), pytest.raises(Exception, match="in the learner"):
        buffer.apply(lambda state, key: (state, failing(jrp.size(state))))
    with pytest.warns(match="has a callback"), pytest.raises(Exception, match="format"):
        buffer.apply(misprint)
    buffer.apply(outer_products, np.ones(2, "f"))
    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
        buffer.apply(outer_products, np.ones(2**15, "f"))
    with pytest.raises(jax.dtypes.TypePromotionError):
        buffer.update_priorities(jrp.Index(*np.ones((3, 1), np.int32)), [1.0])
    with pytest.raises(Exception, match="in the learner"):
        buffer.apply(lambda state, key, x: (state, x), jax.jit(failing)(jnp.ones((99, 99))))
    assert held(buffer) == [0, 1, 2]


def test_a_given_key_leaves_the_buffers_own_alone():
    buffer = counting(seed=5)
    state = buffer.snapshot()
    same(buffer.sample(9, key=KEY), jrp.sample(state, KEY, 9))
    same(buffer.sample(9), jrp.sample(state, nth_key(0, seed=5), 9))


@pytest.mark.slow
def test_apply_runs_a_train_step_after_the_waiting_writes():
    def train(state, key, scale):
        batch = jrp.sample(state, key, 4)
        return jrp.update_priorities(state, batch.index, scale * batch.obs), batch

    buffer = counting(priority=jrp.Priority())
    state = counting(priority=jrp.Priority()).snapshot()
    for n in range(2):
        state, expected = train(state, nth_key(n), 3)
        same(buffer.apply(train, 3), expected)
    returned = buffer.apply(lambda state, key: (state, state))
    buffer.apply(lambda state, key: (jrp.resize(state, 2), None))
    buffer.add(scalar_step(3))
    assert (held(buffer), buffer.capacity) == ([2, 3], 2)
    assert read_all(returned).obs.tolist() == [0, 1, 2]


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_floats_reach_a_function_as_they_do_under_jit(dtype, x64):
    def given(state, key, *arguments):
        return state, (arguments, arguments[0] * jnp.ones(2, jnp.bfloat16), state.env_sizes)

    buffer = jrp.Buffer(np.zeros(63, dtype), 4)
    for first in 0.1, -1e39, float("nan"):
        buffer.add(np.ones(63, dtype))
        arguments = first, 7, {"none": None, "array": np.float32(2), "tiny": 1e-30}
        expected = jax.jit(given)(buffer.snapshot(), KEY, *arguments)[1]
        result = buffer.apply(given, *arguments)
        assert jax.tree.map(jax.typeof, result) == jax.tree.map(jax.typeof, expected)
        assert repr(result) == repr(expected)


def test_apply_consumes_its_arguments_only_if_they_are_donated():
    def train(state, key, *weights):
        return state, [x + jrp.size(state) for x in weights]

    buffer, weights = counting(), jnp.zeros(4, jnp.int32)
    (kept,) = buffer.apply(train, weights)
    (learned,) = buffer.apply(train, kept, donate=True)
    assert (weights.is_deleted(), kept.is_deleted()) == (False, True)
    for unusable in [(kept,), (learned, learned)]:
        buffer.add(scalar_step(len(buffer)))
        with pytest.raises((RuntimeError, ValueError), match=r"(?i)donate|deleted"):
            buffer.apply(train, *unusable, donate=True)
    assert (held(buffer), learned.tolist()) == (list(range(5)), [6] * 4)


@pytest.mark.slow
def test_a_draw_that_was_possible_is_checked_again_if_that_can_change():
    buffer = counting(1, priority=jrp.Priority(epsilon=0))
    assert buffer.can_sample()
    buffer.update_priorities(buffer.sample(1).index, [0.0])
    assert not buffer.can_sample()
    with pytest.raises(ValueError, match="have priority 0"):
        buffer.sample(1)

    buffer = counting()
    assert [buffer.can_sample(n) for n in (3, 4, 3)] == [True, False, True]
    buffer.sample(9)
    buffer.apply(lambda state, key: (jrp.init(scalar_step(), 8), None))
    assert not buffer.can_sample(3)
    with pytest.raises(ValueError, match="the buffer is empty"):
        buffer.sample(9)


@pytest.mark.slow
def test_batches_are_the_next_draws_and_at_most_twice_ahead_old():
    buffer, ahead = counting(0, capacity=1), 3
    batches = buffer.batches(2, ONE_STEP, ahead=ahead)
    with pytest.raises(ValueError, match="the buffer is empty"):
        next(batches)
    for t in range(20):
        buffer.add(scalar_step(t))
        assert t - 2 * ahead < next(batches).obs[0] <= t

    buffer = counting(8)
    state = buffer.snapshot()
    for n, batch in zip(range(7), buffer.batches(8, replace=False, ahead=ahead), strict=False):
        same(batch, jrp.sample(state, nth_key(n), 8, replace=False))


def test_dropped_batches_leave_nothing_behind():
    buffer, threads = counting(0, capacity=1), threading.active_count()
    buffer.add(scalar_step())
    batches = buffer.batches(2, ONE_STEP, ahead=3)
    next(batches)
    references = weakref.ref(batches), weakref.ref(buffer)
    del batches, buffer
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    assert threading.active_count() == threads


def test_files_snapshots_and_imports(tmp_path):
    buffer = counting()
    snapshot = buffer.snapshot()
    buffer.add(scalar_step(3))
    buffer.save(tmp_path / "buffer.npz")
    assert held(jrp.Buffer.load(tmp_path / "buffer.npz")) == [0, 1, 2, 3]
    assert held(jrp.Buffer.from_state(jax.device_get(snapshot))) == [0, 1, 2]

    episode = {"obs": [0, 1] * 3, "action": [0] * 5, "reward": [1] * 5, "terminal": True}
    offline = jrp.Buffer.from_state(jrp.datasets.from_episodes([episode]))
    with pytest.raises(ValueError, match="spare_capacity"):
        offline.add(scalar_step())
    assert set(offline.sample(9).obs.tolist()) == {0, 1}


@pytest.mark.slow
def test_it_is_shown_and_inspected_as_its_state_is():
    plots = pytest.importorskip("jaxreplay.plots")
    buffer = counting(priority=jrp.Priority())
    assert repr(buffer) == repr(buffer.snapshot()).replace("State", "Buffer")
    assert buffer._repr_html_() == buffer.snapshot()._repr_html_().replace("State", "Buffer")
    buffer.add(dataclasses.replace(scalar_step(3), terminated=True))
    assert jrp.episode_table(buffer)["length"].tolist() == [4]
    assert jrp.read_episode(buffer, buffer.sample(()).index).obs.tolist() == [0, 1, 2, 3]
    assert plots.ring(buffer).images[0].get_array().count() == 4
    assert plots.priorities(buffer).patches[0].get_data().values.tolist() == [1] * 4
    plt.close("all")


def test_copies_and_pickles_go_on_with_the_same_draws():
    buffer = counting(seed=3)
    buffer.sample(9)
    buffer.add(scalar_step(3))
    copies = copy.deepcopy(buffer), pickle.loads(pickle.dumps(buffer))
    expected = buffer.sample(9)
    for other in copies:
        same(other.sample(9), expected)


def test_it_can_be_read_while_jax_traces(tmp_path):
    buffer = counting()
    assert jax.jit(lambda x: buffer.save(tmp_path / "buffer.npz") or x + len(buffer))(1) == 4
    assert jrp.size(jrp.load(tmp_path / "buffer.npz")) == 3


def test_a_transfer_guard_changes_nothing_else():
    def surroundings(state, key):
        traces.append(jax.default_device.value)
        return state, None

    buffer, traces = counting(), []
    buffer.apply(surroundings)
    with jax.transfer_guard("disallow"):
        buffer.apply(surroundings)
        with pytest.raises(TypeError, match="cannot be changed under jit"):
            jax.jit(lambda: buffer.sample(2))()
    assert traces == [None]
