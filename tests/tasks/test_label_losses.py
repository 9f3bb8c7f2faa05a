"""The `loss` functions that the recipes for classes, tags, images and embeddings show."""

import pytest
import torch

import toolkit as tk
from tests.support import plain, tasks
from toolkit.tasks import classification, embedding, tagging

DRAW = torch.Generator().manual_seed(0)
LOGITS = torch.randn(4, 3, generator=DRAW)
WEIGHTS = torch.rand(4, 3, generator=DRAW)
CLASSES = [
    (LOGITS, torch.tensor([0, 2, 1, 2]), WEIGHTS[:, 0], "single_label"),
    (LOGITS, WEIGHTS.round(), WEIGHTS, "multi_label"),
    (LOGITS[:, :1], WEIGHTS[:, 0], torch.ones(4), "regression"),
]


@pytest.mark.parametrize(
    ("name", "module", "arguments"),
    [
        *[(name, classification, arguments) for name in ("classify", "images") for arguments in CLASSES],
        ("tag", tagging, (LOGITS.view(2, 2, 3), torch.tensor([[0, 2], [1, -100]]), torch.tensor([[1, 2.0], [3, 0]]))),
        ("embed", embedding, (LOGITS.T.index_fill(1, torch.tensor(3), -torch.inf), 20.0)),
    ],
)
def test_a_recipes_loss_is_its_objectives_default(name, module, arguments):
    shown = tasks.EVERY_RECIPE[name].loss(*arguments)
    torch.testing.assert_close(shown, module.default_loss(*arguments), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["classify", "tag", "images", "embed"])
def test_an_edited_loss_is_trained_on(name, tmp_path, monkeypatch, capsys):
    values = tasks.workplace(name, tmp_path) | {"steps": 1}
    tasks.run(name, values, output_dir=tmp_path / "shipped")
    shipped = tasks.EVERY_RECIPE[name].loss

    def doubled(*arguments):
        loss = shipped(*arguments)
        return loss._replace(sums=2 * loss.sums) if isinstance(loss, tk.Loss) else 2 * loss

    monkeypatch.setattr(tasks.EVERY_RECIPE[name], "loss", doubled)
    tasks.run(name, values)
    for value in ("loss", "grad_norm"):
        before = plain.logged(tmp_path / "shipped", value)[1]
        assert plain.logged(tmp_path / "run", value)[1] == pytest.approx(2 * before, rel=1e-5)
    assert "depends on the micro-batch size" not in capsys.readouterr().err


def test_an_edited_loss_that_depends_on_its_micro_batch_is_reported(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tasks.classify, "loss", lambda logits, *_: logits.square().sum(1) / len(logits))
    tasks.run("classify", tasks.workplace("classify", tmp_path), steps=1)
    assert "depends on the micro-batch size" in capsys.readouterr().err
