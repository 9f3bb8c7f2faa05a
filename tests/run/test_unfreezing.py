"""Weights that the loop freezes or unfreezes."""

import peft
import pytest
import torch

import toolkit as tk
from tests.support import models, plain, runs
from tests.support.processes import launch

ROWS = runs.TRAIN[:7]
SETTINGS = {"steps": 6, "warmup": 0, "schedule": "constant", "max_grad_norm": 0, "weight_decay": 0.0}


def partly_frozen(kind):
    model = models.llama()
    if kind == "adapter":
        torch.manual_seed(0)
        model = peft.get_peft_model(model.bfloat16(), peft.LoraConfig(r=2, target_modules=["q_proj"]))
    first, second = model.get_decoder().layers
    first.requires_grad_(False)
    return model, first, second


def change(step, first, second):
    """Each happens once, so that a resumed loop does not see it."""
    if step == 2:
        first.mlp.requires_grad_(True)
    if step == 3:
        second.requires_grad_(False)
    if step == 4:
        first.mlp.up_proj.requires_grad_(False)


def train(folder, kind, **changes):
    model, first, second = partly_frozen(kind)
    options = {}
    if kind == "own optimizer":
        optimizer = torch.optim.AdamW([w for w in model.parameters() if w.requires_grad], 3e-3, weight_decay=0)
        options = {"optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)}
    run = tk.Run(model, ROWS, tk.CausalLM(), runs.settings(folder, **SETTINGS | changes), **options)
    for batch in run:
        run.step(batch)
        change(run.steps_done, first, second)
    return plain.weights(model)


def unbroken_and_resumed(folder, kind, **changes):
    for stop_after in (2, 5, None):
        resumed = train(folder / "resumed", kind, stop_after=stop_after, **changes)
    return train(folder / "unbroken", kind, **changes), resumed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "processes", "changes"),
    [
        ("own optimizer", 1, {}),
        ("plain", 2, {}),
        ("plain", 2, {"shard": True}),
        ("plain", 2, {"shard": True, "precision": "bf16"}),
        ("plain", 1, {"optimizer": "muon"}),
        ("adapter", 1, {"precision": "bf16"}),
    ],
)
def test_an_unfrozen_layer_trains_and_a_resume_is_exact(tmp_path, kind, processes, changes):
    (unbroken, resumed), *_ = launch(processes, unbroken_and_resumed, tmp_path, kind, **changes)
    plain.assert_identical(resumed, unbroken)

    model, first, second = partly_frozen(kind)
    before = plain.weights(model)
    moved = {
        name for name in before if "layers.0" in name and not torch.equal(before[name].float(), unbroken[name].float())
    }
    assert {name.split(".")[-2] for name in moved} == {"gate_proj", "up_proj", "down_proj"}
    if changes.keys() <= {"shard"}:
        optimizer = torch.optim.AdamW(model.parameters(), 3e-3, weight_decay=0)
        losses = {}
        for step in range(1, 7):
            optimizer.zero_grad()
            loss = plain.mean_loss(model, ROWS)
            loss.backward()
            optimizer.step()
            losses[step] = loss.item()
            change(step, first, second)
        assert plain.logged(tmp_path / "unbroken") == pytest.approx(losses, abs=1e-5)


def test_a_group_that_the_loop_adds_resumes_with_its_own_options_and_an_average_follows(tmp_path):
    def fit(folder, **changes):
        model, first, _ = partly_frozen("adapter")
        settings = runs.settings(folder, **SETTINGS | {"precision": "bf16"} | changes)
        run = tk.Run(model, ROWS, tk.CausalLM(), settings, average=torch.optim.swa_utils.AveragedModel(model))
        for batch in run:
            run.step(batch)
            if run.steps_done == 2:
                run.optimizer.add_param_group({"params": first.mlp.requires_grad_().parameters(), "weight_decay": 5})
        return plain.weights(model)

    for stop_after in (2, 4, None):
        resumed = fit(tmp_path / "resumed", stop_after=stop_after)
    plain.assert_identical(resumed, fit(tmp_path / "unbroken"))


def test_unfreezing_under_an_adapter_is_refused_where_the_run_may_go_back(tmp_path):
    model, first, _ = partly_frozen("adapter")
    run = tk.Run(model, ROWS, tk.CausalLM(), runs.settings(tmp_path, export="best"), valid=ROWS)
    first.requires_grad_()
    with pytest.raises(tk.ToolkitError, match="Use --export last"):
        run.fit()


def own_loop(folder, steps):
    accelerator = tk.create_accelerator("fp32")
    model, first, _ = partly_frozen("plain")
    objective = tk.CausalLM()
    optimizer = torch.optim.AdamW([w for w in model.parameters() if w.requires_grad], 3e-3)
    loader = torch.utils.data.DataLoader(ROWS, 2, collate_fn=objective.collate)
    model, optimizer = accelerator.prepare(model, optimizer)
    progress = tk.resume(accelerator, folder)
    for window in progress.windows(loader, steps=steps):
        tk.update(accelerator, optimizer, tk.backward(accelerator, model, window, objective))
        if progress.step == 2:
            optimizer.add_param_group({"params": first.requires_grad_().parameters(), "lr": 1e-3})
    progress.save()
    return plain.weights(model)


def test_the_helpers_resume_with_a_group_that_the_loop_has_added(tmp_path):
    (unbroken, _) = launch(2, own_loop, tmp_path / "unbroken", 5)
    launch(2, own_loop, tmp_path / "resumed", 3)
    for resumed in launch(2, own_loop, tmp_path / "resumed", 5):
        plain.assert_identical(resumed, unbroken)
