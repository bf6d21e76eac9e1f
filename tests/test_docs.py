import pathlib
import re
import sys
import warnings

import jax.numpy as jnp
import pytest

import jaxreplay as jrp
from jaxreplay._src.episodes.records import episode_slot_of

ROOT = pathlib.Path(__file__).parents[1]
PAGES = {
    page.name: re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


def libraries(block):
    """Those that a block imports and that the README's test command does not install."""
    imported = re.findall(r"^(?:import|from) (\w+)", block, re.MULTILINE)
    installed = {"gymnasium", "h5py", "jax", "jaxreplay", "numpy", "optax", "orbax", "pandas"}
    return sorted(set(imported) - installed - sys.stdlib_module_names)


def runs():
    """A page's plain blocks together, and each other block after the plain ones before it."""
    for page, blocks in PAGES.items():
        if plain := [block for block in blocks if not libraries(block)]:
            yield pytest.param(plain, id=page)
        for i, block in enumerate(blocks):
            if needed := libraries(block):
                earlier = [block for block in blocks[:i] if not libraries(block)]
                yield pytest.param([*earlier, block], id="-".join([page, *needed]))


@pytest.mark.slow
@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("blocks", list(runs()))
def test_code_blocks_run_and_their_assertions_hold(blocks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, needed = {"__name__": "__main__"}, libraries(blocks[-1])
    with warnings.catch_warnings(action="ignore" if needed else None):
        for library in needed:
            # flax can import on a JAX where its nnx does not.
            pytest.importorskip({"flax": "flax.nnx"}.get(library, library), exc_type=ImportError)
        for block in blocks:
            exec(compile(block, "docs", "exec"), names)


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_links_lead_somewhere():
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_picture_of_the_rings_shows_a_real_state():
    obs = jnp.array([10, 11, 12, 20, 21])
    steps = jrp.Step(obs, obs, obs, obs + 1, terminated=obs == 12, truncated=obs < 0)
    state = jrp.extend(jrp.init(jrp.Step(0, 0, 0.0, 0, False, False), capacity=6), steps)
    picture = (ROOT / "docs/architecture.md").read_text("utf-8").split("```text")[1]

    def drawn(label):
        entries = re.search(rf"^ *{label}  +(.*)", picture, re.MULTILINE)[1].split()
        return [int(entry.split(">")[0]) for entry in entries]

    def up_to(newest, ring):
        slots = jnp.arange(1, int(newest[0]) + 1)
        return ring.read(jnp.zeros_like(slots), slots)

    records = up_to(state.cursor.step_slot, state.steps)
    episodes = up_to(state.cursor.episode_slot, state.episodes)
    assert drawn("action, reward") == records.action.tolist()
    assert drawn("episode's slot") == episode_slot_of(records.tag).tolist()
    assert drawn("observations") == up_to(state.cursor.next_obs_slot, state.observations).tolist()
    assert drawn("last serial") == episodes.last_serial.tolist()
    assert drawn("length") == episodes.length.tolist()
