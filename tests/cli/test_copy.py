import pytest

from tests.support.processes import ROOT
from toolkit.cli.main import main


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("words", "written"),
    [
        (["pretrain"], "pretrain.py"),
        (["recipes/pretrain.py", "new/"], "new/pretrain.py"),
        (["pretrain", "a/it's $(mine).py"], "a/it's $(mine).py"),
    ],
)
def test_a_copy_is_the_recipe_and_a_second_never_replaces_it(words, written, tmp_path):
    main(["copy", *words])
    assert (tmp_path / written).read_bytes() == (ROOT / "recipes/pretrain.py").read_bytes()
    (tmp_path / written).write_text("edited")
    with pytest.raises(SystemExit, match=r"Could not write .*exists"):
        main(["copy", *words])
    assert (tmp_path / written).read_text() == "edited"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["copy", "sft"], "Choose from classify, distill, embed, finetune, grpo, images, preference, pretrain"),
        (["copy"], "RECIPE"),
    ],
)
def test_a_mistake_is_named(words, message):
    with pytest.raises(SystemExit, match=f"Error: .*{message}"):
        main(words)
