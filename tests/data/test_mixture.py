import random

import pytest

import toolkit as tk
from tests.support import models, plain
from tests.support.processes import launch
from tests.support.runs import TRAIN, NumberedLM, settings

SOURCES = {"few": TRAIN[:5], "many": TRAIN[5:]}


def test_counts_add_up_never_fall_and_keep_to_the_weights():
    draw = random.Random(0)
    for _ in range(30):
        weights = [draw.choice([0.01, 0.3, 1, 2.5, 70]) for _ in range(draw.randint(2, 5))]
        mixture, before = tk.mix({str(n): [0] for n in range(len(weights))}, weights), [0] * len(weights)
        for total in range(150):
            counts = list(mixture.taken(total).values())
            assert sum(counts) == total
            assert all(now >= then for now, then in zip(counts, before, strict=True))
            assert counts == pytest.approx([total * weight / sum(weights) for weight in weights], abs=len(weights) / 2)
            before = counts


def train(folder, weights=(3, 1), **changes):
    """With a learning rate of 0, so that any step's losses can be worked out from the first weights."""
    chosen = settings(folder, batch_size=8, steps=9, learning_rate=0, **changes)
    run, ids = tk.Run(models.llama(), tk.mix(SOURCES, weights), NumberedLM(), chosen), {}
    for window in run:
        run.step(window)
        real = [batch for batch, mark in zip(window, window.info, strict=True) if mark.real_rows != 0]
        ids[run.steps_done] = [i for batch in real for i in batch["ids"]]
    return ids


def test_each_source_has_its_share_its_own_epochs_and_its_own_loss_in_any_layout(tmp_path):
    steps = train(tmp_path / "one")
    few, many = ([[i for i in ids if (i < 5) == side] for ids in steps.values()] for side in (True, False))
    assert {len(ids) for ids in few} == {6}
    assert sorted(i for ids in few[:5] for i in ids) == sorted([*range(5)] * 6)
    assert sorted(i for ids in many for i in ids) == list(range(5, 23))

    launch(3, train, tmp_path / "moved", stop_after=4, workers=1)
    train(tmp_path / "moved", micro_batch_size=5)
    for name, taken in {"loss_few": few, "loss_many": many, "loss": steps.values()}.items():
        expected = [plain.mean_loss(models.llama(), [TRAIN[i] for i in ids]).item() for ids in taken]
        assert list(plain.logged(tmp_path / "moved", name).values()) == pytest.approx(expected, abs=1e-5)


def test_other_weights_are_other_data_but_the_same_proportions_are_not(tmp_path):
    train(tmp_path, stop_after=2)
    with pytest.raises(tk.ToolkitError, match="its --weights"):
        train(tmp_path, weights=(1, 1))
    assert min(train(tmp_path, weights=(0.75, 0.25))) == 3


@pytest.mark.parametrize(
    ("weights", "message"),
    [([1], "1 values and --data 2"), ([1, 0], "above 0")],
)
def test_weights_that_cannot_be_meant_are_refused(tmp_path, weights, message):
    for name in ("a.txt", "b.txt"):
        (tmp_path / name).write_text("some text " * 50)
    with pytest.raises(tk.ToolkitError, match=message):
        tk.load_corpora(tk.RecipeSettings(data=[tmp_path / "a.txt", tmp_path / "b.txt"], weights=weights))
