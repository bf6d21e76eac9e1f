import pathlib
import re
import sys
import warnings

import pytest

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


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("blocks", list(runs()))
def test_code_blocks_run_and_their_assertions_hold(blocks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, needed = {"__name__": "__main__"}, libraries(blocks[-1])
    with warnings.catch_warnings(action="ignore" if needed else None):
        for library in needed:
            pytest.importorskip(library)
        for block in blocks:
            exec(compile(block, "docs", "exec"), names)


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
                assert anchor in anchors, (page.name, path, anchor)
