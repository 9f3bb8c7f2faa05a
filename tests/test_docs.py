"""The manual's Python runs as it is shown, and its links lead somewhere."""

import json
import re

import pytest

from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {page.name: re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.S) for page in PAGES}


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    (tmp_path / "corpus").mkdir()
    (tmp_path / "corpus" / "manual.txt").write_bytes(PAGES[0].read_bytes())
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("page", [name for name, blocks in EXAMPLES.items() if blocks])
def test_a_pages_examples_run_in_order(page, workplace):
    exec(compile("\n".join(EXAMPLES[page]), page, "exec"), {})


def test_the_notebook_runs_on_a_small_corpus(workplace):
    cells = json.loads((ROOT / "notebooks" / "pretrain.ipynb").read_text(encoding="utf-8"))["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    assert "steps=100" in code
    exec(code.replace("steps=100", "steps=2, data='corpus'"), names := {})
    assert names["results"]["steps_trained"] == 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8")):
        headings = re.findall(r"^#+ (.*)", (page.parent / name).read_text(encoding="utf-8"), re.M)
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings]
