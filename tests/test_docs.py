import pathlib
import re

import pytest

ROOT = pathlib.Path(__file__).parents[1]
PAGES = {
    page.name: re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("page", [page for page, blocks in PAGES.items() if blocks])
def test_code_blocks_run_and_their_assertions_hold(page):
    exec(compile("\n".join(PAGES[page]), page, "exec"), {"__name__": "__main__"})
