"""The Python in the README and the docs runs, and their links lead somewhere."""

import re

import pytest
from support.system import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_the_code_runs(ranks, page):
    code = code_of(page)
    size = 1 if re.search(r"(mon.spawn|proc_mesh|Job)\(", code) else 3
    ran = ranks(size, init=False).run(lambda rank: exec(code, {"__name__": "__main__"}) or rank)
    assert ran == list(range(size))


def test_links_lead_to_files():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)
