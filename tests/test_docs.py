"""The README and the manual: their Python runs, and they stay short. `make site` checks links."""

import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parents[1]
MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = [*MANUAL, ROOT / "CHANGELOG.md"]


def code_in(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


def prose_in(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def files_linked_from(page):
    found = re.findall(r"\]\((?!https?:)([^)#]+)", prose_in(page))
    return {(page.parent / name).resolve() for name in found}


@pytest.mark.parametrize("page", [p for p in PAGES if code_in(p)], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    exec(compile(code_in(page), page.name, "exec"), {})


def test_the_readme_lists_the_pages_that_exist():
    listed = {file for file in files_linked_from(ROOT / "README.md") if file.suffix == ".md"}
    only_on_the_site = {ROOT / "docs" / name for name in ("index.md", "changelog.md")}
    assert listed == set(PAGES) - only_on_the_site - {ROOT / "README.md"}


def test_every_picture_is_shown():
    linked = {file for page in MANUAL for file in files_linked_from(page)}
    assert set((ROOT / "docs").glob("*.png")) <= linked


def test_the_manual_is_under_26000_words_beside_its_generated_tables():
    written = (re.sub(r"(?s)<!--([\w-]+)-->.*?<!--/\1-->", "", p.read_text()) for p in MANUAL)
    assert sum(len(text.split()) for text in written) < 26_000
