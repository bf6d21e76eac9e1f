import html.parser
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import KEY, filled, random_history, scalar_step, stack
from matplotlib.figure import Figure
from model import ends

import jaxreplay as jrp
from jaxreplay import plots

HOSTILE = "<script>alert(1)</script> & $x$"


class Page(html.parser.HTMLParser):
    def __init__(self, shown):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(shown._repr_html_())

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data)

    def after(self, text, count=1):
        start = self.texts.index(text) + 1
        return self.texts[start : start + count]


def history(seed=0):
    return random_history(seed, 16, 2, 4, priority=jrp.Priority(1, 0))


@pytest.mark.slow
def test_the_table_and_each_episode_against_the_list_model():
    empty = jrp.init(scalar_step(reward=np.zeros(2)), 4)
    assert pd.DataFrame(jrp.episode_table(empty))[["return_0", "return_1"]].shape == (0, 2)
    for state, model in itertools.islice(history(), 0, None, 4):
        table = pd.DataFrame(jrp.episode_table(state))
        assert len(table) == model.episodes()
        for row in table.to_dict("records"):
            env, t = row["env"], model.oldest[row["env"]] + row["start"]
            steps = model.rest_of_episode(env, t)
            ending = "terminated" if steps[-1]["terminated"] else "truncated"
            assert row["ending"] == (ending if ends(steps[-1]) else "open")
            assert (row["length"], row["evicted"]) == (len(steps), len(model.earlier(env, t)))
            assert row["return"] == sum(step["reward"] for step in steps)
            read = jrp.read_episode(state, jrp.locate(state, row["start"] + len(steps) // 2, env))
            expected = stack([jrp.Step(**step) for step in steps])
            jax.tree.map(np.testing.assert_array_equal, read, expected)
    with pytest.raises(ValueError, match="names no held transition"):
        jrp.read_episode(state, jrp.locate(state, 99, 0))


@pytest.mark.slow
def test_a_states_page_has_its_counts_and_explains_anomalies():
    *_, (state, model) = history(1)
    page = Page(state)
    assert f"{len(model.held())} transition(s) in {model.episodes()} episode(s)" in page.texts[1]
    assert page.after("obs['id']", 2) == ["int32[]", f"{2 * 11 * 4} B"]
    count, meaning = page.after("unflagged_resets", 2)
    assert (int(count), "manual reset" in meaning) == (model.unflagged_resets, True)
    assert page.after("skipped_priorities") == ["0"]


def test_stacked_consumed_and_abstract_states_have_pages():
    states = [state for state, _ in history()]
    sizes = [int(jrp.size(state)) for state in states]
    assert f"(25,), each with {min(sizes)}..{max(sizes)} " in Page(stack(states)).texts[1]
    assert "abstract" in Page(jax.eval_shape(lambda: states[0])).texts[1]
    only_floats = jax.tree.map(lambda x: x if x.dtype == "float32" else None, states[0])
    assert "abstract" in repr(only_floats)
    jrp.end_episode(states[0], [True, True], donate=True)
    assert "donated" in Page(states[0]).texts[1]


def test_key_names_stay_text():
    item = {HOSTILE: jnp.array([1.0, jnp.nan, 3.0])}
    state = jrp.add(jrp.init_items(item, 4), item)
    pages = Page(state), Page(jrp.sample(state, KEY, 2))
    assert "script" not in pages[0].tags | pages[1].tags
    assert pages[0].after(f"item[{HOSTILE!r}]") == ["float32[3]"]
    assert pages[1].after(f"data[{HOSTILE!r}]", 2) == [
        "float32[2, 3]",
        "1 to 3, mean 2; 2 not finite",
    ]


def test_the_ring_and_its_priorities():
    steps = [scalar_step(t, truncated=t in (2, 4)) for t in range(6)]
    state = filled(steps, 4, priority=jrp.Priority(1, 0))
    ax = plots.ring(state, Figure().subplots())
    four, five, two, three = ax.images[0].get_array()[0]
    assert three == four
    assert len({two, three, five}) == 3
    assert ax.collections[0].get_segments()[0][0, 0] == 2

    state = jrp.update_priorities(state, jrp.locate(state, [0, 1, 2, 3]), [0, 1, 2, 5])
    mean, band = plots.priorities(state, Figure().subplots()).patches
    assert mean.get_data().values.tolist() == [2.5, 1, 0.5, 0]
    assert band.get_data().edges.tolist() == [0, 1, 2, 3, 4]

    _, lengths = plots.episodes(state, Figure().subplots(2))
    assert [line.get_ydata().tolist() for line in lengths.lines] == [[], [2], [1]]


def test_an_episode_keeps_its_colour_as_the_ring_turns():
    state, ax = filled([scalar_step(0)], 4, priority=jrp.Priority(1, 0)), Figure().subplots()
    ends, colours = (2, 3, 9, 11), {}
    for t in range(1, 14):
        state = jrp.add(state, scalar_step(t, truncated=t in ends))
        image = plots.ring(state, ax).images[-1]
        for step in range(max(t - 3, 0), t + 1):
            colour = image.to_rgba(image.get_array())[0, step % 4].tolist()
            assert colours.setdefault(np.searchsorted(ends, step), colour) == colour
    for a, b in itertools.pairwise(colours.values()):
        assert np.abs(np.subtract(a, b)).max() > 0.2


def test_a_sample_of_equal_priorities_is_as_likely_as_a_uniform_draw(monkeypatch):
    monkeypatch.setattr("jaxreplay._src.inspect.plots.chances._MAX_TRANSITIONS", 2)
    state = filled([scalar_step(t) for t in range(6)], 4, priority=jrp.Priority(1, 0))
    mean, _ = plots.priorities(state, Figure().subplots()).patches
    np.testing.assert_array_equal(mean.get_data().values, [1, np.nan, 1])


@pytest.mark.slow
def test_goals_and_frames():
    obs = [
        {"achieved_goal": np.float32([t, -t]), "desired_goal": np.float32([9, 9])} for t in range(4)
    ]
    state = filled([jrp.Step(a, 0, 0, b, False, False) for a, b in itertools.pairwise(obs)], 4)
    hindsight = jrp.Hindsight(jrp.goals.DistanceReward(0.5))
    ax = plots.goals(state, KEY, jrp.locate(state, 1), hindsight, ax=Figure().subplots())
    assert ax.collections[0].get_offsets().tolist() == [[2, -2], [3, -3]]
    assert ax.lines[-1].get_xydata().tolist() == [[9, 9]]

    axes = plots.frames(np.uint8([[[0]], [[200]]]), Figure().subplots(2))
    assert [ax.images[0].get_array().item() for ax in axes] == [0, 1]
    with pytest.raises(ValueError, match="Pick one row"):
        plots.frames(np.zeros((32, 4, 84, 84)))
