"""The README and the manual: their Python runs, their links work, and they stay short."""

import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = [*MANUAL, ROOT / "CHANGELOG.md"]


def code_in(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


def prose_in(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def links_in(page):
    """The file and the anchor of each link within the repository."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_in(page))
    return [((page.parent / (name or page.name)).resolve(), anchor) for name, anchor in found]


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", prose_in(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [p for p in PAGES if code_in(p)], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    exec(compile(code_in(page), page.name, "exec"), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = [
        f"{file.name}#{anchor}"
        for file, anchor in links_in(page)
        if not file.exists() or (anchor and anchor not in anchors_in(file))
    ]
    assert broken == []


def test_every_page_and_picture_is_linked_to():
    linked = {file for page in MANUAL for file, _ in links_in(page)}
    files = [*(ROOT / "docs").glob("*.md"), *(ROOT / "docs").glob("*.png")]
    assert [file.name for file in files if file.resolve() not in linked] == []


def test_the_manual_is_under_22500_words():
    assert sum(len(page.read_text().split()) for page in MANUAL) < 22_500
