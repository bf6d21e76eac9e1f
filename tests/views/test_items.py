import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, all_indices, assert_drawn_with, filled, scalar_step

import jaxreplay as jrp

ITEM = {"id": 0, "latent": jnp.zeros(2, jnp.bfloat16), "board": np.zeros((3, 200), np.uint8)}


@pytest.mark.slow
@pytest.mark.parametrize("view", [jrp.Items(), jrp.Items(3, stride=2)], ids=["single", "runs"])
def test_items_against_lists(view):
    rng, length = np.random.default_rng(0), view.length or 1
    state = jrp.init_items(ITEM, 14, num_envs=2, priority=jrp.Priority(1, 0, view))
    streams = [[], []]
    for first in range(0, 1000, 50):
        time = rng.choice([1, 11])
        ids, mask = first + np.arange(2 * time).reshape(time, 2), rng.random((time, 2)) < 0.7
        items = jax.tree.map(lambda x, n=time: np.zeros((n, 2, *np.shape(x)), int), ITEM)
        state = jrp.extend(state, {**items, "id": ids}, mask=mask, donate=True)
        for env, stream in enumerate(streams):
            stream += ids[mask[:, env], env].tolist()

        runs = [
            stream[t : t + length]
            for stream in streams
            for t in range(0, len(stream) - length + 1, view.stride)
            if t >= len(stream) - 7
        ]
        held = jax.device_get(jrp.get(state, all_indices(state), view))
        assert held.data["id"][held.valid].reshape(-1, length).tolist() == runs
        if runs:
            state = jrp.update_priorities(
                state, held.index, held.data["id"].reshape(14, -1)[:, 0] % 3
            )
            total = sum(run[0] % 3 for run in runs)
            drawn = jrp.sample(state, KEY, 500, view).data["id"].reshape(500, -1)[:, 0]
            assert_drawn_with({run[0]: run[0] % 3 / total for run in runs}, drawn.tolist())


def test_a_view_of_earlier_items_knows_of_eviction():
    @jrp.settings
    class Recent(jrp.View):
        history = 2

        def read(self, reader):
            return reader.elapsed

    state = jrp.extend(jrp.init_items(0, 4), np.arange(6))
    assert jrp.get(state, jrp.locate(state, [1, 2, 3]), Recent()).data.tolist() == [0, 4, 5]


def test_nothing_but_the_items_is_stored():
    assert jrp.init_items(ITEM, 1000).nbytes == pytest.approx(1000 * (4 + 4 + 600), abs=64)


def test_runs_are_written_back_and_survive_a_resize():
    state = jrp.init_items((0, jnp.bfloat16(0)), 4)
    for t in range(6):
        state = jrp.add(state, (t, 0))
    run = jrp.get(state, jrp.locate(state, 1), jrp.Items(2))
    state = jrp.resize(jrp.update_extras(state, run.step_index, (None, [0.5, 1.5])), 3)
    ids, latents = jrp.sample(state, KEY, (), jrp.Items(3)).data
    assert (ids.tolist(), latents.tolist()) == ([3, 4, 5], [0.5, 1.5, 0])
    assert "size=3" in repr(state)
    assert "item=(int32[], bfloat16[])" in repr(state)


@pytest.mark.parametrize(
    "call",
    [
        lambda s, _: jrp.sample(s, KEY, 1, jrp.Transitions()),
        lambda s, _: jrp.sample(s, KEY, 1, jrp.Sequences(1, "cross")),
        lambda s, _: jrp.can_sample(s, 1, jrp.Episodes(1)),
        lambda s, _: jrp.end_episode(s),
        lambda s, _: jrp.newest_episode(s, 1),
        lambda s, index: jrp.returns_to_go(s, index, 1),
        lambda s, index: jrp.sample_goals(s, KEY, index, jrp.goals.Future()),
        lambda s, index: jrp.relabel(s, KEY, jrp.get(s, index), jrp.Hindsight(print)),
        lambda *_: jrp.init_items(0, 4, priority=jrp.Priority(view=jrp.Episodes(1))),
    ],
)
def test_what_needs_episodes_says_so(call):
    state = jrp.add(jrp.init_items(0, 4), 0)
    with pytest.raises(ValueError, match="holds plain items"):
        call(state, jrp.locate(state, 0))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jrp.sample(filled([scalar_step()], 4), KEY, 1, jrp.Items()), "holds steps"),
        (lambda: jrp.init({"x": 0}, 4), "use init_items"),
        (lambda: jrp.can_sample(jrp.init_items(0, 8, num_envs=2), 1, jrp.Items(5)), "at most 4"),
        (lambda: jrp.init_items({}, 4), "at least one array"),
        (lambda: jrp.add(jrp.init_items({"x": 0}, 4), {"y": 0}), r"item\['x'\] is missing"),
        (lambda: jrp.extend(jrp.init_items(np.zeros(3), 4), np.zeros(3)), r"axes \[time, 3\]"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
