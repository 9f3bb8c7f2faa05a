"""The manual's Python runs as it is shown, and its links lead somewhere."""

import re

import pytest
import torch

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
def test_a_pages_examples_run_in_order(page, workplace, quick_processes):
    exec(compile("\n".join(EXAMPLES[page]), page, "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8")):
        headings = re.findall(r"^#+ (.*)", (page.parent / name).read_text(encoding="utf-8"), re.M)
        assert not anchor or anchor in [heading.lower().replace("'", "").replace(" ", "-") for heading in headings]


def test_porting_a_loop_takes_under_ten_lines_and_trains_the_same_weights(workplace):
    lines = re.findall(r"```diff\n(.*?)```", (ROOT / "docs/helpers.md").read_text(encoding="utf-8"), re.S)[0].split(
        "\n"
    )
    before, after = {}, {}
    exec("\n".join(line[1:] for line in lines if not line.startswith("+")), before)
    exec("\n".join(line[1:] for line in lines if not line.startswith("-")), after)
    torch.testing.assert_close(after["model"].state_dict(), before["model"].state_dict())
    assert after["loss"] == pytest.approx(before["loss"])
    assert max(sum(line.startswith(sign) for line in lines) for sign in "+-") < 10
