"""The manual's examples run, and its links lead somewhere."""

import re
import runpy
import subprocess
import sys

import pytest

from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
RUNNER = """
import ast, asyncio, sys
from tidegate.testing import fresh_store
with fresh_store(), asyncio.Runner() as _runner:
    for _example in sys.argv[1:]:
        _code = compile(_example, "example", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if (_awaitable := eval(_code)) is not None:
            _runner.run(_awaitable)
"""


def named(page):
    return page.name


@pytest.mark.parametrize("page", [p for p in PAGES if EXAMPLE.search(p.read_text())], ids=named)
def test_examples_run(page, tmp_path):
    command = [sys.executable, "-c", RUNNER, *EXAMPLE.findall(page.read_text())]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=named)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_picture_of_the_algorithms_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "draw_algorithms.py"))
    assert script["PICTURE"].read_text() == script["draw"]()
