import json
import math
import shutil
from importlib import metadata

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoModelForCausalLM

import toolkit as tk
from tests.support import models, plain
from tests.support.processes import launch, outcomes
from tests.support.runs import TRAIN, VALID, checkpoints, settings, train
from tests.support.scaler import accelerator_with_scaler

LM = tk.CausalLM()
X = torch.arange(30.0).view(10, 3) / 30
POINTS = TensorDataset(X, X.sum(1))


def line():
    return models.build(lambda _: nn.Linear(3, 1), None)


def squared_error(model, batch):
    return (model(batch[0])[:, 0] - batch[1]).square()


def test_the_run_folder_holds_what_it_should(tmp_path):
    model = models.llama()
    results = tk.Run(model, TRAIN, LM, settings(tmp_path, steps=6, log_every=4), valid=VALID).fit()

    assert tk.parse_settings(tk.Settings, ["--config", str(tmp_path / "config.json")]) == settings(
        tmp_path, steps=6, log_every=4, compile=False
    )
    first = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[0])
    assert list(first) == ["step", "loss", "learning_rate", "grad_norm", "tokens_per_second"]
    assert (list(plain.logged(tmp_path)), list(plain.logged(tmp_path, "eval_loss"))) == ([1, 4, 6], [5, 6])

    stored = json.loads((tmp_path / "results.json").read_text())
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert stored.items() >= results.items()
    assert stored["eval_loss"] == pytest.approx(plain.mean_loss(exported, VALID).item(), abs=1e-6)
    assert (stored["eval_examples"], stored["eval_count"]) == (7, sum(len(row["input_ids"]) - 1 for row in VALID))
    assert stored["versions"]["torch"] == metadata.version("torch")
    assert (stored["layout"]["processes"], stored["layout"]["precision"]) == (1, "fp32")
    plain.assert_identical(plain.weights(exported), plain.weights(model))


def test_the_first_lines_say_what_is_about_to_run(tmp_path, capfd):
    model = models.llama()
    tk.Run(model, TRAIN, LM, settings(tmp_path, steps=2)).fit()
    output = capfd.readouterr()
    parameters = model.num_parameters()
    for fact in (
        "cpu, 1 process",
        "fp32",
        f"{parameters:,} parameters",
        "7 examples per step, in micro-batches of up to 2",
    ):
        assert fact in output.out
    assert "step 1/2" in output.out
    assert "ETA" in output.out
    assert (output.err, output.out.count("\r")) == ("", 0)


def test_throughput_counts_the_real_tokens_of_all_processes(tmp_path):
    window = next(iter(tk.Run(models.llama(), TRAIN, LM, settings(tmp_path, batch_size=23))))
    assert window.tokens == sum(len(row["input_ids"]) for row in TRAIN)
    assert window.tokens < sum(batch["input_ids"].numel() for batch in window)


@pytest.mark.parametrize(("length", "steps"), [({}, 4), ({"epochs": 2}, 8), ({"epochs": 0.3}, 2)])
def test_epochs_count_the_short_last_batch(tmp_path, length, steps):
    assert tk.Run(models.llama(), TRAIN, LM, settings(tmp_path, steps=None, **length)).total_steps == steps


def test_a_plain_function_trains_any_module_with_the_users_optimizer_and_scheduler(tmp_path):
    def parts():
        model = line()
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)

    expected, optimizer, scheduler = parts()
    for _ in range(7):
        optimizer.zero_grad()
        squared_error(expected, POINTS.tensors).mean().backward()
        optimizer.step()
        scheduler.step()

    for stop_after in (3, None):
        model, optimizer, scheduler = parts()
        chosen = settings(tmp_path, steps=7, batch_size=10, max_grad_norm=0, stop_after=stop_after)
        tk.Run(model, POINTS, squared_error, chosen, optimizer=optimizer, scheduler=scheduler).fit()
    exported = safetensors.torch.load_file(tmp_path / "model" / "model.safetensors")
    torch.testing.assert_close(exported, plain.weights(expected), rtol=0, atol=1e-6)
    assert list(plain.logged(tmp_path, "learning_rate").values()) == [0.1 * 0.5 ** (step // 2) for step in range(7)]


def test_extra_state_resumes(tmp_path):
    def with_average(folder, stop_after=None):
        model = line()
        average = torch.optim.swa_utils.AveragedModel(model)
        run = tk.Run(model, POINTS, squared_error, settings(folder, stop_after=stop_after), state={"average": average})
        for batch in run:
            run.step(batch)
            average.update_parameters(model)
        return plain.weights(average)

    with_average(tmp_path / "broken", stop_after=7)
    plain.assert_identical(with_average(tmp_path / "broken"), with_average(tmp_path / "unbroken"))


def test_named_terms_are_logged_with_the_global_count(tmp_path):
    def loss_fn(model, batch):
        return tk.Loss(squared_error(model, batch), terms={"target": batch[1]})

    results = tk.Run(line(), POINTS, loss_fn, settings(tmp_path, steps=1, batch_size=10), valid=POINTS).fit()
    assert [plain.logged(tmp_path, "target")[1], results["eval_target"]] == pytest.approx([X.sum(1).mean().item()] * 2)


def train_with_nans(folder, bad_steps, **changes):
    model = line()

    def loss_fn(model, batch):
        is_bad = model.training and run.accelerator.process_index == 1 and run.steps_done + 1 in bad_steps
        return squared_error(model, batch) * (math.nan if is_bad else 1)

    run = tk.Run(model, POINTS, loss_fn, settings(folder, batch_size=5, save_every=1, **changes))
    weights = {}
    for batch in run:
        run.step(batch)
        weights[run.steps_done] = plain.weights(model)
        run.save()
    return weights, run.results


def test_a_non_finite_step_is_skipped_everywhere_logged_and_counted(tmp_path):
    """L11."""
    for weights, results in launch(2, train_with_nans, tmp_path, {3, 4, 6, 7}, steps=8, max_skipped=3):
        plain.assert_identical(weights[4], weights[2])
        assert not torch.equal(weights[5]["bias"], weights[4]["bias"])
        assert weights[8]["weight"].isfinite().all()
        assert results["skipped_steps"] == 4
    assert plain.logged(tmp_path, "skipped") == dict.fromkeys([3, 4, 6, 7], "non-finite")
    assert [step for step, loss in plain.logged(tmp_path).items() if loss is None] == [3, 4, 6, 7]
    assert plain.logged(tmp_path, "learning_rate")[5] == pytest.approx(3e-3 * 4 / 6)


def test_several_non_finite_steps_stop_the_run_with_the_last_good_checkpoint(tmp_path):
    """L11."""
    for failure in outcomes(2, train_with_nans, tmp_path, range(4, 99), keep_last=1):
        assert failure.kind == "ToolkitError"
        assert "5 steps in a row, up to step 8" in failure.message
    assert checkpoints(tmp_path) == [3]
    assert list(launch(2, train_with_nans, tmp_path, ())[0][0]) == list(range(4, 21))


def test_a_scalers_back_off_is_counted_but_does_not_stop_the_run(tmp_path):
    """P2."""
    model, accelerator = line(), accelerator_with_scaler(2.0**16)
    model.bias.register_hook(lambda gradient: gradient * (math.inf if accelerator.scaler.get_scale() > 2**8 else 1))
    results = tk.Run(model, POINTS, squared_error, settings(tmp_path, max_skipped=2), accelerator=accelerator).fit()
    assert (results["steps_trained"], results["skipped_steps"]) == (20, 8)
    assert plain.logged(tmp_path, "skipped") == dict.fromkeys(range(1, 9), "overflow")


def test_a_batch_without_targets_is_reported_once_and_changes_nothing(tmp_path, capsys):
    """L6."""
    model, rows = models.llama(), [row | {"labels": [-100] * len(row["input_ids"])} for row in TRAIN]
    with pytest.raises(tk.ToolkitError, match=r"3 were skipped \(no targets\)"):
        tk.Run(model, rows, LM, settings(tmp_path, steps=3)).fit()
    plain.assert_identical(plain.weights(model), plain.weights(models.llama()))
    assert plain.logged(tmp_path, "skipped") == dict.fromkeys([1, 2, 3], "no targets")
    assert capsys.readouterr().err.count("had no targets") == 1


def train_on_scripted_scores(folder, script, **changes):
    """The evaluation loss after step n is script[n - 1]."""
    model = line()

    def loss_fn(model, batch):
        loss = squared_error(model, batch)
        return loss if model.training else torch.full_like(loss, script[run.steps_done - 1])

    chosen = settings(folder, **{"steps": len(script), "eval_every": 1, "keep_last": 1} | changes)
    run = tk.Run(model, POINTS, loss_fn, chosen, valid=POINTS)
    weights = {}
    for batch in run:
        run.step(batch)
        weights[run.steps_done] = plain.weights(model)
        run.evaluate()
    if run.finished:
        run.export()
    return weights, run.results


@pytest.mark.parametrize("stop_after", [None, 4])
def test_patience_survives_a_restart_and_the_best_is_exported(tmp_path, stop_after):
    """R16."""
    script = [3, 2, 2, 2, 2, 1, 1, 1]
    weights, _ = train_on_scripted_scores(tmp_path, script, patience=3, stop_after=stop_after)
    _, results = train_on_scripted_scores(tmp_path, script, patience=3)
    assert (results["steps_trained"], results["best_step"], results["stopped_early"]) == (5, 2, True)
    assert checkpoints(tmp_path) == [2, 5]
    plain.assert_identical(safetensors.torch.load_file(tmp_path / "model" / "model.safetensors"), weights[2])


def test_rotation_keeps_the_best_the_newest_the_last_before_a_decay_and_the_multiples(tmp_path):
    """R10."""
    train_on_scripted_scores(tmp_path, [3, 1, *[2] * 8], schedule="wsd", keep_every=3)
    assert checkpoints(tmp_path) == [2, 3, 6, 8, 9, 10]


def test_a_score_where_more_is_better_picks_the_best_by_its_name(tmp_path):
    class Accurate(tk.Objective):
        def metrics(self, scores):
            return {"accuracy": {2: 0.9}.get(run and run.steps_done, 0.5)}

    chosen, run = settings(tmp_path, steps=4, eval_every=1, best_metric="accuracy"), None
    run = tk.Run(line(), POINTS, Accurate(squared_error), chosen, valid=POINTS)
    assert run.fit()["best_step"] == 2


def test_eval_limit_applies_mid_run_and_the_results_cover_everything(tmp_path):
    _, _, results = train(tmp_path, steps=6, eval_limit=3)
    assert plain.logged(tmp_path, "eval_examples") == {5: 3, 6: 3}
    assert results["eval_examples"] == 7


def test_data_given_to_evaluate_is_watched_and_other_sets_are_logged_by_name(tmp_path):
    run = tk.Run(models.llama(), TRAIN, LM, settings(tmp_path, steps=4))
    for batch in run:
        run.step(batch)
        if run.every(3):
            run.evaluate(VALID)
            run.evaluate({"seen": TRAIN})
    assert plain.logged(tmp_path, "eval_examples") == {3: 7, 4: 7}
    assert plain.logged(tmp_path, "eval_seen_examples") == {3: 23, 4: 23}
    assert run.results["eval_examples"] == 7


def decide_on_one_rank(folder):
    run = tk.Run(line(), POINTS, squared_error, settings(folder, steps=10, keep_last=9), valid=POINTS)
    calls = {(0, 2): run.evaluate, (1, 3): run.save, (0, 4): run.save, (1, 4): run.evaluate, (0, 6): run.stop}
    for batch in run:
        run.step(batch)
        calls.get((run.accelerator.process_index, run.steps_done), list)()
    return run.steps_done, run.finished


@pytest.mark.slow
def test_the_others_join_a_rank_that_evaluates_saves_or_stops(tmp_path):
    """H2."""
    assert launch(3, decide_on_one_rank, tmp_path) == [(6, False)] * 3
    assert plain.logged(tmp_path, "eval_examples") == {2: 10, 4: 10}
    assert checkpoints(tmp_path) == [2, 3, 4, 6]  # the first is kept as the best


def go_astray(folder, how):
    run = tk.Run(line(), POINTS, squared_error, settings(folder, steps=3), valid=POINTS)
    is_main = run.accelerator.is_main_process
    for batch in run:
        if is_main and how == "run.save":
            run.save()
        run.step(batch)
        if is_main and how == "run.evaluate(data)":
            run.evaluate([POINTS[0]])
        if is_main and how == "run.export":
            break
    run.export()


@pytest.mark.parametrize("how", ["run.save", "run.evaluate(data)", "run.export"])
def test_a_call_that_the_others_cannot_join_is_an_error_on_all_and_no_deadlock(tmp_path, how):
    """H2."""
    for failure in outcomes(2, go_astray, tmp_path, how):
        assert failure.kind == "ToolkitError"
        assert f"process 0 reached {how}" in failure.message


class TwoHeads(nn.Module):
    def __init__(self, _=None):
        super().__init__()
        self.low, self.high, self.never = nn.Linear(3, 1), nn.Linear(3, 1), nn.Linear(3, 1)


def train_on_parts(folder, stop_after=None):
    def loss_fn(model, batch):
        return squared_error(model.low if batch[1][0] < 2 else model.high, batch)

    model = models.build(TwoHeads, None)
    chosen = settings(folder, batch_size=2, micro_batch_size=1, stop_after=stop_after)
    tk.Run(model, POINTS, loss_fn, chosen).fit()
    return plain.weights(model)


@pytest.mark.slow
def test_an_objective_may_call_parts_of_the_model_and_leave_others_unused(tmp_path):
    """H4."""
    launch(2, train_on_parts, tmp_path / "many", stop_after=7)
    for weights in launch(3, train_on_parts, tmp_path / "many"):
        torch.testing.assert_close(weights, train_on_parts(tmp_path / "one"), rtol=0, atol=1e-6)


def train_on_own_share(folder, which):
    data = {"training": TRAIN, "evaluation": VALID, which: TRAIN[tk.create_accelerator("fp32").process_index : 22 : 2]}
    tk.Run(models.llama(), data["training"], LM, settings(folder), valid=data["evaluation"])


@pytest.mark.parametrize("which", ["training", "evaluation"])
def test_data_that_differs_between_ranks_is_refused(tmp_path, which):
    for failure in outcomes(2, train_on_own_share, tmp_path, which):
        assert f"{which} data differs between processes" in failure.message


@pytest.mark.parametrize(
    ("arguments", "changes", "message"),
    [
        ({"train": DataLoader(TRAIN)}, {}, "is a DataLoader. Pass a list"),
        ({"train": []}, {}, "training data is empty"),
        ({"train": [{"text": "words"}]}, {}, "Tokenise the data first"),
        ({"state": {"counter": 3}}, {}, "state_dict"),
        ({}, {"patience": 2}, "need evaluation data"),
        ({}, {"log_with": ["tensorbored"]}, "tensorbored is unknown"),
        ({"model": line(), "train": POINTS, "objective": squared_error}, {"gradient_checkpointing": True}, "not offer"),
    ],
)
def test_what_cannot_be_done_is_refused_before_anything_is_written(tmp_path, arguments, changes, message):
    arguments = {"model": models.llama(), "train": TRAIN, "objective": LM} | arguments
    with pytest.raises(tk.ToolkitError, match=message):
        tk.Run(**arguments, settings=settings(tmp_path / "run", **changes))
    assert not (tmp_path / "run").exists()


def test_a_best_metric_that_is_no_score_is_refused(tmp_path):
    with pytest.raises(tk.ToolkitError, match="f1 is not among the scores"):
        train(tmp_path, steps=1, best_metric="f1")


def test_a_batch_that_is_not_stepped_is_an_error(tmp_path):
    with pytest.raises(tk.ToolkitError, match="for each batch of the run"):
        list(tk.Run(line(), POINTS, squared_error, settings(tmp_path)))


def test_the_launchers_own_compilation_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "EAGER")
    monkeypatch.delattr(torch, "compile")
    with pytest.raises(tk.ToolkitError, match="use --compile"):
        tk.Run(line(), POINTS, squared_error, settings(tmp_path))


def evaluate_slices(folder):
    run = tk.Run(line(), POINTS, squared_error, settings(folder, steps=3))
    for batch in run:
        run.step(batch)
        run.evaluate(list(POINTS)[:4])
        run.evaluate(list(POINTS)[4:8])
    return run.results


def test_equal_data_is_the_watched_data_and_an_unnamed_other_set_is_told_once(tmp_path, capsys):
    evaluate_slices(tmp_path)
    assert list(plain.logged(tmp_path, "eval_loss")) == [1, 2, 3]
    assert capsys.readouterr().err.count("did not log") == 1


def test_running_a_finished_run_again_keeps_the_scores_of_data_that_only_its_loop_names(tmp_path):
    results, stored = evaluate_slices(tmp_path), (tmp_path / "results.json").read_text()
    assert "eval_loss" in results
    assert (evaluate_slices(tmp_path), (tmp_path / "results.json").read_text()) == (results, stored)


def test_evaluations_around_the_loop_do_not_make_early_stopping_depend_on_interruptions(tmp_path):
    for stop_after in (2, None):
        chosen = settings(tmp_path, learning_rate=0, patience=3, stop_after=stop_after)
        run = tk.Run(line(), POINTS, squared_error, chosen, valid=POINTS)
        run.evaluate()
        run.fit()
        run.evaluate()
    assert (run.steps_done, list(plain.logged(tmp_path, "eval_loss"))) == (15, [0, 5, 10, 15])


def test_evaluations_before_and_after_the_loop_reach_the_trackers(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run = tk.Run(line(), POINTS, squared_error, settings(tmp_path, steps=2, log_with=["tensorboard"]), valid=POINTS)
    run.evaluate()
    run.fit()
    run.evaluate({"test": POINTS})
    board = events.EventAccumulator(str(tmp_path / "trackers" / tmp_path.name)).Reload()
    steps = {name: [row.step for row in board.Scalars(name)] for name in ("loss", "eval_loss", "eval_test_loss")}
    assert steps == {"loss": [1, 2], "eval_loss": [0, 2], "eval_test_loss": [2]}


def modules_in_eval_mode(folder, model, data, objective):
    """Their names in each forward pass of a loop that calls `model.eval()`."""
    found = set()

    def loss_fn(model, batch):
        found.add(tuple(name for name, module in model.named_modules() if not module.training))
        return objective(model, batch)

    chosen = settings(folder, steps=2, batch_size=4)
    run = tk.Run(model, data, tk.Objective(loss_fn, objective.collate), chosen)
    for batch in run:
        run.step(batch)
        model.eval()
    return found


@pytest.mark.parametrize("adapter", [False, True])
def test_every_step_trains_with_dropout_even_if_the_model_came_in_eval_mode(tmp_path, adapter):
    model = models.llama().eval()
    if adapter:
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_dropout=0.1))
    assert modules_in_eval_mode(tmp_path, model, TRAIN, LM) == {()}


def test_only_a_batch_norm_that_was_frozen_on_purpose_stays_in_eval_mode(tmp_path):
    frozen, pretrained = (nn.Sequential(nn.BatchNorm1d(3), nn.Dropout()).eval() for _ in range(2))
    model = nn.Sequential(nn.BatchNorm1d(3).eval(), frozen.requires_grad_(False), pretrained, line())
    assert modules_in_eval_mode(tmp_path, model, POINTS, tk.Objective(squared_error)) == {("0", "1.0")}


def test_a_missing_best_checkpoint_is_noticed_on_resume_and_the_way_out_works(tmp_path):
    train_on_scripted_scores(tmp_path, [1, 2, 2, 2], export="best", stop_after=3)
    shutil.rmtree(tmp_path / "checkpoints/step-1")
    with pytest.raises(tk.ToolkitError, match=r"step-1 is missing.*--export last"):
        tk.Run(line(), POINTS, squared_error, settings(tmp_path, steps=4, export="best"), valid=POINTS)
    assert train_on_scripted_scores(tmp_path, [1, 2, 2, 2], export="last")[1]["step"] == 4


def test_a_damaged_best_checkpoint_is_never_exported(tmp_path):
    run = tk.Run(line(), POINTS, squared_error, settings(tmp_path, learning_rate=0, export="best"), valid=POINTS)
    run.evaluate()
    file = next((tmp_path / "checkpoints/step-0").glob("*.distcp"))
    file.write_bytes(file.read_bytes().replace(run.model.weight.detach().numpy().tobytes(), bytes(12)))
    with pytest.raises(tk.ToolkitError, match="has changed since it was saved"):
        run.fit()
