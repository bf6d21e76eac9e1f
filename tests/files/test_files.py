import dataclasses
import functools
import io
import itertools
import json
import os
import pathlib
import pickle
import signal
import subprocess
import sys
import typing
import zipfile

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, all_indices, filled, random_history, read_all, scalar_step, stack

import jaxreplay as jrp
from jaxreplay._src.contents import tables
from jaxreplay.datasets import from_ogbench

VERSION_1 = pathlib.Path(__file__).parent / "version_1.npz"
VIEW = jrp.Sequences(3, stride=2, frame_stack=2)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "buffer.npz"


def reloaded(path, state, **options):
    jrp.save(path, state)
    return jrp.load(path, **options)


def observed(state):
    held, drawn = jrp.get(state, all_indices(state)), jrp.sample(state, KEY, 20, VIEW)
    return held, drawn, state.unflagged_resets, state.skipped_priorities


@pytest.mark.slow
def test_a_loaded_state_goes_on_like_the_saved_one(path, monkeypatch):
    monkeypatch.setattr(tables, "_BLOCK_ENTRIES", 7)
    observe = jax.jit(observed)
    for seed in range(3):
        options = {"mean_episode_length": 4, "priority": jrp.Priority(0.5, 0.1, VIEW)}
        histories = [random_history(seed, 16, 2, **options) for _ in range(2)]
        states = [None, None]
        for t in range(25):
            states = [history.send(s)[0] for history, s in zip(histories, states, strict=True)]
            errors = np.random.default_rng(t).choice([1, 2, t, np.nan], 16)
            states = [jrp.update_priorities(s, all_indices(s), errors) for s in states]
            states[1] = reloaded(path, states[1]) if t % 4 == 0 else states[1]
            chex.assert_trees_all_equal(*map(observe, states))
        assert jax.tree.structure(states[0]) == jax.tree.structure(states[1])


@pytest.mark.parametrize(("adds", "held"), [(0, []), (5, [0, 1, 2, 3, 4]), (7, [2, 3, 4, 5, 6])])
def test_a_file_holds_the_steps_in_order_and_numpy_reads_it(path, adds, held):
    state = jrp.init(scalar_step(), 5)
    for t in range(adds):
        state = jrp.add(state, scalar_step(t, reward=t))
    assert read_all(reloaded(path, state)).obs.tolist() == held
    with np.load(path) as arrays:
        assert arrays["reward/0"].tolist() == held
        np.savez_compressed(path.with_name("again.npz"), **arrays)
    assert read_all(jrp.load(path.with_name("again.npz"))).obs.tolist() == held


@pytest.mark.slow
def test_a_deep_tree_and_counters_past_2_to_the_32(path):
    rng, state = np.random.default_rng(0), jrp.init_items(0, 99_000, priority=jrp.Priority())
    cursor = state.cursor.replace(serial=jnp.array([2**32 - 3], jnp.uint32))
    state = jrp.extend(dataclasses.replace(state, cursor=cursor), np.arange(120_000))
    index = jrp.locate(state, np.arange(99_000))
    state = jrp.update_priorities(state, index, rng.exponential(size=99_000))
    draws = (jrp.sample(s, KEY, 5000) for s in (state, reloaded(path, state)))
    chex.assert_trees_all_equal(*draws)


@pytest.mark.slow
def test_every_kind_of_leaf_and_container(path, x64):
    item = {
        "floats": [jnp.bfloat16([1.5, -0.0]), jnp.float8_e4m3fn(3), np.float64(0.1), 1j],
        "others": (np.int64(16_777_217), jnp.int4(-3), True, np.zeros((0, 2), np.uint8), None),
        "keys": {1: KEY, 2: jax.random.key(5, impl="rbg")},
        "step": scalar_step(),
    }
    state = jrp.add(jrp.init_items(item, 1), item)
    loaded = reloaded(path, state)
    assert loaded.schema == state.schema
    assert all(jax.tree.leaves(jax.tree.map(lambda a, b: (a == b).all(), loaded, state)))
    if x64:
        with jax.enable_x64(False), pytest.raises(ValueError, match=r"float64.*jax_enable_x64"):
            jrp.load(path)


def test_a_pickled_state_saves_the_same_file_and_one_of_bits_loads(path):
    item = {"a": 1.5, "b": -3, "c": True, "d": 1j, "e": np.float16([0.25, 2])}
    state = jrp.add(jrp.init_items(item, 1), item)
    jrp.save(path, pickle.loads(pickle.dumps(state)))
    with np.load(path) as file:
        arrays = dict(file)
    items = {name: x for name, x in arrays.items() if name.startswith("item/")}
    assert [x.tolist() for x in items.values()] == [[1.5], [-3], [True], [1j], [[0.25, 2]]]
    np.savez(path, **arrays | {name: x.view(f"u{x.itemsize}") for name, x in items.items()})
    chex.assert_trees_all_equal(jrp.load(path), state)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Explicitly requested dtype")
def test_64_bits_that_are_unpickled_without_x64_raise_and_replace_no_file(path):
    with jax.enable_x64(True):
        state = jrp.add(jrp.init_items(0.0, 2), 0.1)
        jrp.save(path, state)
        pickles = pickle.dumps(state), pickle.dumps(jrp.Buffer.from_state(state))
    halved = pickle.loads(pickles[0])
    for call in (
        lambda: pickle.loads(pickles[1]),
        lambda: jrp.resize(halved, 2),
        lambda: jrp.sample(halved, KEY, 1),
        lambda: jrp.save(path, halved),
    ):
        with pytest.raises(ValueError, match=r"float64.*jax_enable_x64"):
            call()
    with jax.enable_x64(True):
        with pytest.raises(ValueError, match=r"lost half.*only then load or unpickle"):
            jrp.sample(halved, KEY, 1)
        for state in (jrp.load(path), pickle.loads(pickles[0])):
            assert jrp.sample(state, KEY, 1).data.tolist() == [0.1]
        assert pickle.loads(pickles[1]).sample(1).data.tolist() == [0.1]


class Position(typing.NamedTuple):
    x: int


def test_custom_nodes_need_a_template(path):
    example = jrp.Step(Position(1), 0, 0, Position(2), False, False)
    state = filled([example], 5)
    with pytest.raises(ValueError, match=r"holds a Position.*like="):
        reloaded(path, state)
    for like in (example, jrp.init(example, 1)):
        assert read_all(jrp.load(path, like=like)).next_obs == Position([2])
    with pytest.raises(ValueError, match=r"like describes .*float32.* holds .*\.obs\.x': int32"):
        jrp.load(path, like=dataclasses.replace(example, obs=Position(1.0), next_obs=Position(1.0)))


@pytest.mark.slow
def test_a_stack_of_states(path):
    options = {"mean_episode_length": 4, "priority": jrp.Priority(0.5, 0.1, VIEW)}
    states = [s for s, _ in itertools.islice(random_history(0, 16, 2, **options), 1, None, 4)]
    states = jax.tree.map(lambda leaf: leaf.reshape(2, 3, *leaf.shape[1:]), stack(states))
    observe = jax.jit(jax.vmap(jax.vmap(observed)))
    chex.assert_trees_all_equal(observe(reloaded(path, states)), observe(states))


def assert_is_version_1(state):
    batch = jax.device_get(jrp.get(state, all_indices(state)))
    assert batch.obs["position"].tolist() == [2, 3, 10, 11, 101, 102, 200, 201]
    assert batch.next_obs["position"].tolist() == [3, 4, 11, 12, 102, 103, 201, 202]
    assert batch.obs["pixels"][1][:, 0].tolist() == [2, 3, 10, 11, 101, 102, 200, 201]
    assert batch.action.tolist() == batch.extras[0].tolist() == [2, 3, 4, 5, 1, 2, 3, 4]
    assert batch.reward.tolist() == [1, 1.5, 2, 2.5, 0.5, 1, 1.5, 2]
    assert (batch.terminated + 2 * batch.truncated).tolist() == [0, 1, 0, 0, 0, 2, 0, 2]
    assert batch.index.serial.tolist() == [3, 4, 5, 6, 2, 3, 4, 5]
    np.testing.assert_allclose(batch.probability * 29, [1, 2, 3, 4, 5, 6, 7, 1], rtol=1e-6)
    assert (state.unflagged_resets, state.skipped_priorities) == (1, 1)


def test_a_version_1_file():
    state = jrp.load(VERSION_1)
    assert_is_version_1(state)
    starts = jrp.get(state, all_indices(state), jrp.Sequences(1)).is_first
    assert starts[:, 0].tolist() == [0, 0, 1, 0, 0, 0, 1, 0]


def test_damage_anywhere_is_refused_or_harmless(path):
    whole, rng, refused = VERSION_1.read_bytes(), np.random.default_rng(0), 0
    for position in rng.choice(len(whole), 150, replace=False):
        path.write_bytes(whole[:position])
        with pytest.raises(ValueError, match=r"cut short|not written by"):
            jrp.load(path)
        flipped = bytearray(whole)
        flipped[position] ^= 1 << rng.integers(8)
        path.write_bytes(flipped)
        try:
            assert_is_version_1(jrp.load(path))
        except ValueError as error:
            refused += str(path) in str(error) or pytest.fail(str(error))
    assert refused > 100


def with_manifest(**changes):
    with np.load(VERSION_1) as arrays:
        manifest = json.loads(arrays["manifest"].tobytes()) | changes
    return {"manifest": np.frombuffer(json.dumps(manifest).encode(), np.uint8)}


def nested(depth):
    structure = b'{"list": [' * depth + b"null" + b"]}" * depth
    text = with_manifest(structure="here")["manifest"].tobytes().replace(b'"here"', structure)
    return {"manifest": np.frombuffer(text, np.uint8)}


def with_entry(name, position, value):
    with np.load(VERSION_1) as arrays:
        array = arrays[name]
    (array.view(np.uint8) if array.dtype == bool else array)[position] = value
    return {name: array}


def refusal(path, changes):
    with np.load(VERSION_1) as arrays:
        np.savez(path, **{**arrays, **changes})
    with pytest.raises(ValueError, match=path.name) as error:
        jrp.load(path)
    return error


HUGE = {"streams/steps": np.array([2**28] * 2), "streams/written": np.array([2**28] * 2)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"manifest": np.zeros(3)}, "not written by jaxreplay.save"),
        ({"manifest": np.array([{}])}, "not written by jaxreplay.save"),
        (with_manifest(version=3), "version 3.*Upgrade"),
        (with_manifest(leaves=None), "damaged"),
        (
            with_manifest(capacity=2**29, observations_per_env=2**29) | HUGE,
            r"declares bfloat16|declares .*536870912",
        ),
        (HUGE, "do not fit its capacity"),
        ({"episode_lengths": np.int32([1, 1, 1, 1])}, "do not add up"),
        ({"masses": np.zeros(7, np.float32)}, r"declares float32\[8\] for masses"),
        *[(nested(depth), "manifest") for depth in (300, 450, 100_000)],
        (with_manifest(observations_per_env=2**29), "do not agree"),
        (with_manifest(stack=[2**40, 2**40]), "declares a buffer of"),
        (with_manifest(stack=[1] * 70), "no valid stack"),
        (with_manifest(priority_starts=None), "declares no priorities"),
        *[(with_entry("masses", 3, x), "masses") for x in (np.nan, -1, np.inf, 1e-35, 1e35)],
        *[
            (with_entry(f"priority/{name}", 0, x), name)
            for name in ("alpha", "epsilon", "largest")
            for x in (np.nan, -1, np.inf)
        ],
        (with_entry("priority/largest", 0, 0), "largest"),
        (with_entry("terminated", 0, 1), "does not end its episode"),
        (with_entry("truncated", 3, 1), "does not end its episode"),
        (with_entry("truncated", 1, 2), "does not end its episode"),
        (with_entry("streams/is_open", 0, 2), "counters"),
        (with_entry("streams/unflagged_resets", 0, 2**32), "counters"),
        (with_entry("episode_lengths", 0, 99), "do not add up"),
    ],
)
def test_a_file_that_is_not_right_says_why(path, changes, message):
    refusal(path, changes).match(message)


def test_the_smallest_and_the_largest_masses_load(path):
    state = jrp.extend(jrp.init_items(0, 3, priority=jrp.Priority(1, 0)), [0, 1, 2])
    state = jrp.update_priorities(state, jrp.locate(state, [0, 1, 2]), [0, 1e-35, 1e35])
    chex.assert_trees_all_equal(reloaded(path, state).priorities, state.priorities)


def test_a_wrong_type_anywhere_in_the_manifest_is_refused(path):
    def variants(value):
        """`value`, with one part at a time swapped for one of another type."""
        yield from (x for x in ("x", -1.5, [[]], {"x": 0}) if type(x) is not type(value))
        if type(value) is int:
            yield from (float(value), True)
        if type(value) is list and value:
            yield from ([x, *value[1:]] for x in variants(value[0]))
        if type(value) is dict:
            yield from (value | {key: x} for key in value for x in variants(value[key]))

    for manifest in variants(json.loads(with_manifest()["manifest"].tobytes())):
        refusal(path, {"manifest": np.frombuffer(json.dumps(manifest).encode(), np.uint8)})


def test_an_array_that_declares_more_than_it_holds_is_refused(path):
    header = io.BytesIO()
    declared = {"descr": "|u1", "fortran_order": False, "shape": (2**40,)}
    np.lib.format.write_array_header_1_0(header, declared)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("manifest.npy", header.getvalue())
    with pytest.raises(ValueError, match="declares 1,099,511,627,904 bytes"):
        jrp.load(path)


@pytest.mark.slow
def test_a_kill_during_save_leaves_the_previous_file(path):
    path.write_bytes(VERSION_1.read_bytes())
    script = f"""
import os, signal, numpy as np, jaxreplay as jrp
from jaxreplay._src.contents import export
export._read_bits = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
jrp.save({str(path)!r}, jrp.add(jrp.init_items(0, 1), 0))
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert len(list(path.parent.glob("*.partial"))) == 1
    assert_is_version_1(jrp.load(path))


def test_a_failed_save_leaves_nothing_behind(tmp_path):
    state = jrp.load(VERSION_1)
    (tmp_path / "folder").mkdir()
    with pytest.raises(IsADirectoryError):
        jrp.save(tmp_path / "folder", state)
    with pytest.raises(TypeError, match="cannot run under jit"):
        jax.eval_shape(functools.partial(jrp.save, tmp_path / "traced"), state)
    assert [entry.name for entry in tmp_path.iterdir()] == ["folder"]


@pytest.mark.usefixtures("standard_promotion")
def test_a_train_state_passes_through_orbax(tmp_path):
    import orbax.checkpoint as ocp

    train_state = {"weights": jnp.ones(3), "buffer": jrp.load(VERSION_1)}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step_1", train_state)
        checkpointer.wait_until_finished()
        fresh = jax.tree.map(jnp.zeros_like, train_state)
        assert_is_version_1(checkpointer.restore(tmp_path / "step_1", fresh)["buffer"])


@pytest.mark.parametrize("other", [{"action": 0.0}, {"extras": {"a": 0, "c": 0}}])
def test_orbax_refuses_a_state_that_packs_other_steps_alike(tmp_path, other):
    import orbax.checkpoint as ocp

    example = jrp.Step(0.0, 0, 0.0, 0.0, False, False, {"a": 0, "b": 0})
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step_1", jrp.init(example, 4))
        checkpointer.wait_until_finished()
        target = jrp.init(dataclasses.replace(example, **other), 4)
        with pytest.raises(ValueError, match="do not match"):
            checkpointer.restore(tmp_path / "step_1", target)


@pytest.mark.parametrize(
    ("where", "error", "message"),
    [
        ("gs://bucket/b.npz", ValueError, "is a URL.*local path"),
        (pathlib.Path("s3://bucket/b.npz"), ValueError, "is a URL"),
        ("simplecache::gs://bucket/b.npz", ValueError, "is a URL"),
        *[(x, IsADirectoryError, "is a folder") for x in ("", ".", "ck/", "ck/.", "ck/a/..")],
        ("pipe", OSError, "is a pipe"),
        ("link", OSError, "is a pipe"),
    ],
)
def test_a_path_that_is_no_local_file_is_refused(tmp_path, monkeypatch, where, error, message):
    monkeypatch.chdir(tmp_path)
    os.mkfifo("pipe")
    os.symlink("pipe", "link")
    save = functools.partial(jrp.save, state=jrp.init(scalar_step(), 5))
    for call in (save, jrp.load, from_ogbench):
        with pytest.raises(error, match=message):
            call(where)
    assert sorted(os.listdir()) == ["link", "pipe"]
    assert pathlib.Path("link").is_fifo()


def test_a_read_only_file_is_read_but_not_replaced(tmp_path):
    path = tmp_path / "12:30" / "buffer.npz"
    jrp.save(path, jrp.load(VERSION_1))
    path.chmod(0o444)
    with pytest.raises(PermissionError, match="is read-only"):
        jrp.save(path, jrp.init(scalar_step(), 5))
    assert_is_version_1(jrp.load(path))
