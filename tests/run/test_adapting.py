"""What a user changes in a recipe has the effect that it would have in a plain loop."""

import json
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import toolkit as tk
from tests.support import cuda, models, plain, runs
from tests.tasks.test_decoders import tiny
from toolkit.settings.run import is_higher_better

ROWS = [row | {"label": row["id"] % 2} for row in models.rows(5, lengths=[9, 2, 17, 5, 12])]
ONE_STEP = {"steps": 1, "batch_size": 5, "micro_batch_size": 5, "learning_rate": 0}


class Distilled(tk.CausalLM):
    def __init__(self, teacher):
        self.teacher = teacher

    def loss_from_output(self, model, batch, output):
        loss = super().loss_from_output(model, batch, output)
        taught = self.model_output(self.teacher, batch).logits.softmax(-1)
        gaps = F.cross_entropy(output.logits.mT, taught.mT, reduction="none")
        return loss._replace(sums=loss.sums + (gaps * (batch["shift_labels"] != -100)).sum(1))


class DistilledInAModule(nn.Module):
    def __init__(self, teacher):
        super().__init__()
        self.teacher = teacher

    def forward(self, model, batch):
        return Distilled(self.teacher)(model, batch)


def distil(folder, holder):
    """The first loss, how often the student ran for it, and the teacher's modes and device."""
    model = models.llama()
    teacher = models.llama(dropout=0.5, seed=1).requires_grad_(False).eval()
    collate = tk.CausalLM().collate
    objective = {
        "attribute": Distilled(teacher),
        "module": tk.Objective(DistilledInAModule(teacher), collate),
        "closure": tk.Objective(lambda model, batch: Distilled(teacher)(model, batch), collate),
        "subclass": type("Both", (DistilledInAModule, tk.Objective), {"collate": staticmethod(collate)})(teacher),
    }[holder]
    run = tk.Run(model, ROWS, objective, runs.settings(folder, **ONE_STEP), valid=ROWS)
    calls = []
    with model.get_input_embeddings().register_forward_hook(lambda *_: calls.append(model.training)):
        results = run.fit()
    modes = {part.training for part in teacher.modules()}
    return plain.logged(folder)[1], results["eval_loss"], calls.count(True), modes, teacher.device.type


def distilled_loss():
    student = models.llama()
    teacher = models.llama(seed=1)
    total = 0
    for row in ROWS:
        ids = torch.tensor([row["input_ids"]])
        total += plain.summed_loss(student, row)[0]
        total += F.cross_entropy(student(ids).logits[0, :-1], teacher(ids).logits[0, :-1].softmax(-1), reduction="sum")
    return pytest.approx(total.item() / sum(len(row["input_ids"]) - 1 for row in ROWS), abs=1e-5)


def distil_every_way(folder):
    return [distil(folder / holder, holder) for holder in ("attribute", "module", "closure", "subclass")]


@pytest.mark.slow
def test_a_teacher_is_on_the_device_in_the_mode_it_was_given_and_the_student_runs_once(tmp_path):
    (found,) = cuda.launch(1, distil_every_way, tmp_path)
    assert found == [(distilled_loss(), distilled_loss(), 1, {False}, "cuda")] * 4


def test_trials_leave_one_set_of_hooks_on_a_teacher_and_on_the_model(tmp_path):
    class Layerwise(tk.CausalLM):
        handle = None

        def loss_from_output(self, model, batch, output):
            self.handle = self.handle or model.model.norm.register_forward_hook(lambda *_: self.calls.append(1))
            self.layers = len(self.model_output(teacher, batch, output_hidden_states=True).hidden_states)
            return super().loss_from_output(model, batch, output)

    teacher = models.llama(seed=1).requires_grad_(False)
    objective = Layerwise()
    objective.calls = []
    objective.cached = teacher(torch.tensor([[1]]))  # a dict that refuses `update`
    tk.Run(models.llama(), ROWS, objective, runs.settings(tmp_path, steps=2, batch_size=1, micro_batch_size=None)).fit()
    assert (objective.layers, objective.calls) == (3, [1])


def devices_of_held_modules(folder):
    class Featurised(tk.Objective):
        def __init__(self):
            self.features = nn.Linear(1, 2).requires_grad_(False)
            self.projection = nn.Linear(3, 1)

        def collate(self, examples):
            return self.features(torch.stack(examples))

        def __call__(self, model, batch):
            return self.projection(model(batch))[:, 0]

    objective = Featurised()
    with pytest.raises(tk.ToolkitError, match="Linear would never be trained"):
        tk.Run(nn.Linear(2, 3), [torch.ones(1)] * 2, objective, runs.settings(folder, steps=2)).fit()
    return objective.features.weight.device.type, objective.projection.weight.device.type


def test_a_module_that_collates_stays_on_the_host_and_one_that_nothing_trains_is_refused(tmp_path):
    assert cuda.launch(1, devices_of_held_modules, tmp_path) == [("cpu", "cuda")]


def test_an_objective_that_hands_on_to_masked_lm_gets_its_scores(tmp_path):
    masked = tk.MaskedLM(models.WordPieces(), 0.5)
    wrapper = tk.Objective(masked, masked.collate)
    wrapper.augment = masked.augment
    scores = [tk.score_model(models.bert(), ROWS, item, runs.settings(tmp_path)) for item in (masked, wrapper)]
    assert scores[0]["eval_loss"] == pytest.approx(scores[1]["eval_loss"], abs=1e-6)


def classifier():
    model = tiny(
        "bert",
        auto=transformers.AutoModelForSequenceClassification,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
    )
    return model, tk.Classification(models.WordPieces(), ["a", "b"], "single_label")


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("part", ["bert.encoder.layer.0.intermediate", "bert.encoder.layer.1", "bert.encoder"])
def test_a_hook_sees_what_the_plain_model_gives(tmp_path, part, when):
    model, objective = classifier()
    seen = []
    watch = partial(
        model.get_submodule(part).register_forward_hook,
        lambda _m, _i, out: seen.append(out if torch.is_tensor(out) else out[0]),
    )
    if when == "before":
        watch()
    run = tk.Run(model, ROWS, objective, runs.settings(tmp_path, **ONE_STEP))
    if when == "after":
        watch()
    for window in run:
        run.step(window)
        model(window[-1]["input_ids"], window[-1]["attention_mask"])
    plain.assert_identical(seen[-2], seen[-1])


def test_a_loss_gets_the_plain_models_hidden_states(tmp_path):
    class Penalised(tk.Classification):
        def model_output(self, model, batch):
            return super().model_output(model, batch, output_hidden_states=True)

        def loss_from_output(self, model, batch, output):
            sizes = (output.hidden_states[-1][..., 0] * batch["attention_mask"]).sum(1)
            return super().loss_from_output(model, batch, output)._replace(terms={"size": sizes})

    model, _ = classifier()
    expected = sum(model.bert(torch.tensor([row["input_ids"]]))[0][..., 0].sum() for row in ROWS) / 5
    tk.Run(
        model, ROWS, Penalised(models.WordPieces(), ["a", "b"], "single_label"), runs.settings(tmp_path, **ONE_STEP)
    ).fit()
    assert plain.logged(tmp_path, "size") == {1: pytest.approx(expected.item(), abs=1e-5)}


def test_an_objective_that_is_made_of_a_built_in_one_keeps_its_fast_paths(tmp_path):
    class Doubled(tk.Objective):
        def __init__(self):
            self.inner = tk.CausalLM()
            self.collate = self.inner.collate
            self.check = self.inner.check

        def __call__(self, model, batch):
            self.was_fused = self.inner.fast_paths.fused_loss is not None
            return self.inner(model, batch)

    objective = Doubled()
    tk.Run(models.llama(), ROWS, objective, runs.settings(tmp_path, **ONE_STEP)).fit()
    assert objective.was_fused
    assert objective.inner.fast_paths.model is None


def test_a_plain_augmentation_leaves_evaluation_alone(tmp_path, capsys):
    class Shortened(tk.CausalLM):
        def augment(self, example, seed):
            return {"input_ids": example["input_ids"][:2]}

    model = models.llama()
    results = tk.Run(model, ROWS, Shortened(), runs.settings(tmp_path, **ONE_STEP), valid=ROWS).fit()
    shortened = [{"input_ids": row["input_ids"][:2]} for row in ROWS]
    assert plain.logged(tmp_path)[1] == pytest.approx(plain.mean_loss(model, shortened).item(), abs=1e-5)
    assert results["eval_loss"] == pytest.approx(plain.mean_loss(model, ROWS).item(), abs=1e-5)
    assert "augment" not in capsys.readouterr().err


@pytest.mark.parametrize("change", ["adds a target", "crops"])
def test_an_augmentation_that_the_loss_cannot_do_without_runs_in_evaluation_with_a_note(tmp_path, change, capsys):
    class Needed(tk.Objective):
        def augment(self, example, seed):
            return {"x": example["x"][:2]} if change == "crops" else example | {"target": torch.tensor(3.0)}

        def __call__(self, model, batch):
            return model(batch["x"])[:, 0] * 0 + (batch["x"].sum(1) if change == "crops" else batch["target"])

    data = [{"x": torch.full((4 if change == "crops" else 2,), 1.5)}] * 3
    results = tk.score_model(nn.Linear(2, 1), data, Needed(), runs.settings(tmp_path))
    assert results["eval_loss"] == 3
    assert "augment runs in evaluation too" in capsys.readouterr().err


CALLS = 0


def test_trials_leave_no_trace_in_an_objective(tmp_path):
    class Stateful(tk.Objective):
        def __init__(self):
            self.seen = []
            self.total = torch.zeros(())
            self.draws = random.Random(0)
            self.norm = nn.BatchNorm1d(1, affine=False)

        def __call__(self, model, batch):
            global CALLS
            nonlocal calls
            CALLS += 1
            calls += 1
            self.seen += batch.flatten().tolist()
            self.total += batch.sum()
            self.last = self.draws.random()
            self.norm(batch)
            for weight in momentum.parameters():
                weight.data += 1
            return tk.Loss(model(batch)[:, 0], terms={"accuracy": batch[:, 0]})

    calls = 0
    before = CALLS
    objective = Stateful()
    momentum = nn.Linear(1, 1).requires_grad_(False)
    weights = plain.weights(momentum)
    data = list(torch.arange(4.0)[:, None])
    settings = runs.settings(tmp_path, steps=1, micro_batch_size=None, best_metric="accuracy")
    run = tk.Run(nn.Linear(1, 1), data, objective, settings, valid=data, state={"momentum": momentum})
    assert (calls, CALLS - before, objective.seen, objective.total, objective.norm.num_batches_tracked) == (
        0,
        0,
        [],
        0,
        0,
    )
    assert not hasattr(objective, "last")
    plain.assert_identical(plain.weights(momentum), weights)
    for batch in run:
        run.step(batch)
        assert (calls, sorted(objective.seen), objective.last) == (1, [0, 1, 2, 3], random.Random(0).random())


def test_a_finished_runs_results_stay_when_its_loss_is_edited(tmp_path, capsys):
    class Doubled(tk.CausalLM):
        def __call__(self, model, batch):
            loss = super().__call__(model, batch)
            return loss._replace(sums=2 * loss.sums)

    def fit(objective, valid=ROWS, **changes):
        return tk.Run(models.llama(), ROWS, objective, runs.settings(tmp_path, **ONE_STEP | changes), valid=valid).fit()

    first = fit(tk.CausalLM())
    written = (tmp_path / "results.json").read_bytes()
    assert fit(Doubled()) == first
    assert (tmp_path / "results.json").read_bytes() == written
    assert "To train anew, add --overwrite" in capsys.readouterr().out
    assert fit(tk.CausalLM(), final_eval_limit=2)["eval_examples"] == 2
    assert fit(tk.CausalLM())["eval_examples"] == 5
    assert fit(tk.CausalLM(), ROWS[:3])["eval_examples"] == 3
    assert json.loads((tmp_path / "results.json").read_text())["eval_examples"] == 3


def test_scores_know_their_direction():
    lower = ["rmse", "eval_ppl", "cross_entropy", "eval_loss", "val/MAE", "loss_iou", "bits_per_byte"]
    higher = ["eval_macro_f1", "rougeL", "reward_margin", "mcc", "exact_match"]
    assert [name for name in lower + higher if is_higher_better(name, None)] == higher
    assert is_higher_better("rmse", True)


@pytest.mark.parametrize(("name", "best", "higher"), [("rmse", 3, None), ("drift", 1, True), ("loss_iou", 3, False)])
def test_the_best_checkpoint_follows_the_direction_and_an_unknown_one_is_refused(tmp_path, name, best, higher):
    def falling(model, batch):
        return tk.Loss(model(batch)[:, 0], terms={name: model(batch)[:, 0]})

    data = [torch.ones(1)] * 2
    settings = runs.settings(tmp_path, steps=3, eval_every=1, best_metric=name)
    if higher is not None:
        with pytest.raises(tk.ToolkitError, match="--higher-is-better"):
            tk.Run(nn.Linear(1, 1), data, falling, settings, valid=data)
        settings.higher_is_better = higher
    assert tk.Run(nn.Linear(1, 1), data, falling, settings, valid=data).fit()["best_step"] == best
