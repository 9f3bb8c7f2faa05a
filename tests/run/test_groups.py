"""Examples that belong together: buckets of one shape, and the whole groups of a ranking loss."""

import json

import pytest
import torch
from torch import nn

import toolkit as tk
from tests.support import plain
from tests.support.processes import launch

DRAW = torch.Generator().manual_seed(0)
QUERIES = torch.randint(7, (30,), generator=DRAW)
ROWS = [{"key": key, "x": torch.randn(int(key) % 3 + 1, 2, generator=DRAW)} for key in QUERIES]


def network():
    torch.manual_seed(0)
    return nn.Linear(2, 1)


def scores_of(model, x):
    return model(x).mean((1, 2))


class Buckets(tk.Objective):
    """Its examples of different shapes cannot be stacked."""

    def group_key(self, row):
        return row["x"].shape

    def __call__(self, model, batch):
        return (scores_of(model, batch["x"]) - 1).square()


class Ranking(tk.Objective):
    whole_groups = True

    def group_key(self, row):
        return row["key"]

    def __call__(self, model, batch):
        assert batch["key"].tolist() == QUERIES[batch["key"][0] == QUERIES].tolist()
        return tk.Loss(-scores_of(model, batch["x"]).log_softmax(0), predictions=batch["key"])

    def describe(self, example, prediction):
        return {"is_own": bool(example["key"] == prediction)}


def plain_loss(objective, model, rows):
    groups = [[row for row in rows if row["key"] == key] for key in range(7)]
    scores = [scores_of(model, torch.stack([row["x"] for row in group])) for group in groups if group]
    return torch.cat([-s.log_softmax(0) if objective is Ranking else (s - 1).square() for s in scores]).mean()


def train(folder, stop_after, micro_batch_size):
    """Returns each step's examples, by objective."""
    steps = {}
    for objective, batch_size in ((Buckets, 11), (Ranking, 3)):
        model = network()
        settings = tk.Settings(
            output_dir=str(folder / objective.__name__), epochs=2, batch_size=batch_size, log_every=1
        )
        vars(settings).update(precision="fp32", schedule="constant", warmup=0, max_grad_norm=0, final_eval_limit=20)
        vars(settings).update(stop_after=stop_after, micro_batch_size=micro_batch_size)
        run = tk.Run(model, ROWS, objective(), settings, valid=ROWS, optimizer=torch.optim.SGD(model.parameters(), 0.1))
        steps[objective] = []
        for batch in run:
            steps[objective].append(run.examples())
            run.step(batch)
        if not stop_after:
            run.export()
    return steps


def test_buckets_and_whole_groups_train_as_plain_pytorch_across_changes_of_layout(tmp_path):
    legs = [
        launch(processes, train, tmp_path, *rest)[0] for processes, *rest in [(3, 2, 2), (2, 4, 5), (1, None, None)]
    ]
    for objective in (Buckets, Ranking):
        steps = [rows for leg in legs for rows in leg[objective]]
        assert [sum(map(len, epoch)) for epoch in (steps[:3], steps[3:])] == [30, 30]
        model, losses = network(), []
        for rows in steps:
            model.zero_grad()
            loss = plain_loss(objective, model, rows)
            loss.backward()
            torch.optim.SGD(model.parameters(), 0.1).step()
            losses.append(loss.item())
        assert list(plain.logged(tmp_path / objective.__name__).values()) == pytest.approx(losses, abs=1e-5)

    lines = [json.loads(line) for line in (tmp_path / "Ranking/predictions.jsonl").read_text().splitlines()]
    assert 0 < len(lines) < 30
    assert all(line["is_own"] for line in lines)
    expected = plain_loss(Ranking, model, [ROWS[line["index"]] for line in lines]).item()
    assert json.loads((tmp_path / "Ranking/results.json").read_text())["eval_loss"] == pytest.approx(expected, abs=1e-5)


def test_whole_groups_that_cannot_be_kept_are_refused(tmp_path):
    def fit(data=ROWS, **options):
        objective = tk.Objective(Buckets(), whole_groups=True, **options)
        tk.Run(network(), data, objective, tk.Settings(output_dir=str(tmp_path), steps=1)).fit()

    with pytest.raises(tk.ToolkitError, match="needs a group_key"):
        fit()
    with pytest.raises(tk.ToolkitError, match="not a stream or a mixture"):
        fit(tk.mix({"a": ROWS, "b": ROWS}, [1, 1]), group_key=Ranking().group_key)
    fit(group_key=Ranking().group_key)
    with pytest.raises(tk.ToolkitError, match="holds another run"):
        fit(group_key=Buckets().group_key)
