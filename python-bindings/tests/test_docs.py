"""The manual's Python runs, and its links lead somewhere. `cargo test` runs its Rust."""

import re
from pathlib import Path

import pytest

DOCS = Path(__file__).resolve().parents[2] / "docs"
PAGES = [*sorted(DOCS.glob("*.md")), DOCS.with_name("README.md")]
NEEDS = {"import Image": "PIL", "dask": "distributed"}


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_the_code_of_each_page_runs(page, python, tmp_path):
    code = "\n".join(blocks(page))
    for module in (module for mark, module in NEEDS.items() if mark in code):
        pytest.importorskip(module)
    (tmp_path / "page.py").write_text(code)
    done = python("page.py")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^:)#]*)#?([^:)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", line).lower().replace(" ", "-") for line in headings]
            assert anchor in slugs, f"{path}#{anchor}"
