import importlib.util
import inspect
import pathlib
import re
import warnings

import pytest

import jaxreplay as jrp

ROOT = pathlib.Path(__file__).parents[1]
PAGES = {
    page.name: re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


ENV_LIBRARIES = {"brax", "dm_env", "gymnax", "jumanji"}


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("page", [page for page, blocks in PAGES.items() if blocks])
def test_code_blocks_run_and_their_assertions_hold(page):
    names = {"__name__": "__main__"}
    for block in PAGES[page]:
        needed = ENV_LIBRARIES & set(re.findall(r"^import (\w+)", block, re.MULTILINE))
        if all(map(importlib.util.find_spec, needed)):
            with warnings.catch_warnings(action="ignore" if needed else None):
                exec(compile(block, page, "exec"), names)


@pytest.mark.parametrize("name", jrp.__all__)
def test_the_reference_has_every_public_name_with_its_parameters(name):
    entry = re.search(rf"`{name}(\(.*?\))?`", (ROOT / "docs" / "api.md").read_text("utf-8"))
    assert entry
    if inspect.isfunction(getattr(jrp, name)) and entry[1]:
        listed = re.findall(r"[(,] ?(\w+)", entry[1])
        assert listed == list(inspect.signature(getattr(jrp, name)).parameters)


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
                assert anchor in anchors, (page.name, path, anchor)
