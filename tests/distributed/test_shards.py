"""`--shard` is a change of layout like any other."""

import json
import os

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import toolkit as tk
from tests.run.test_promise import OPTIMIZERS, WELL_CONDITIONED, plain_run
from tests.support import models, plain
from tests.support.processes import launch, outcomes
from tests.support.runs import TRAIN, VALID, global_batches, settings, train

FSDP2 = {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"}


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_sharded_run_follows_a_plain_loop(tmp_path, optimizer):
    """No weight's rows divide by three, and the gradient is clipped."""
    options = {"build": WELL_CONDITIONED, "optimizer": optimizer, "save_every": 20}
    batches = global_batches(launch(3, train, tmp_path, shard=True, **options))
    for name, expected in plain_run(batches, optimizer).items():
        assert plain.logged(tmp_path, name) == pytest.approx(expected, abs=1e-5), name
    assert max(plain.logged(tmp_path, "grad_norm").values()) > 1
    assert json.loads((tmp_path / "results.json").read_text())["layout"]["sharded"]


@pytest.mark.slow
def test_one_checkpoint_resumes_on_any_process_count_sharded_or_not(tmp_path):
    """Muon leaves some weights to AdamW, so this covers both."""
    options = {"build": models.gpt2, "dropout": 0.2, "optimizer": "muon"}
    train(tmp_path / "unbroken", **options)
    for processes, shard, stop_after in [(1, False, 3), (3, False, 7), (2, True, 11), (3, True, 15), (1, False, None)]:
        launch(processes, train, tmp_path / "moved", shard=shard, stop_after=stop_after, **options)
    for name in ("loss", "eval_loss"):
        assert plain.logged(tmp_path / "moved", name) == pytest.approx(
            plain.logged(tmp_path / "unbroken", name), abs=1e-5
        )


@pytest.mark.slow
@pytest.mark.parametrize(("optimizer", "precision"), [("muon", "bf16"), ("adamw", "fp16")])
def test_a_killed_sharded_run_ends_bit_identical(tmp_path, optimizer, precision):
    options = {"build": models.gpt2, "dropout": 0.5, "optimizer": optimizer, "precision": precision}
    options |= {"steps": 10, "shard": True, "micro_batch_size": None, "gradient_checkpointing": precision == "bf16"}
    expected = launch(3, train, tmp_path / "unbroken", **options)[0]
    assert {failure.message for failure in outcomes(3, train, tmp_path / "broken", kill_at=7, **options)} == {"-9"}
    ids, weights, results = launch(3, train, tmp_path / "broken", **options)[0]
    assert (min(ids), results) == (6, expected[2])  # step 5 was saved as the best
    plain.assert_identical(weights, expected[1])
    assert plain.logged(tmp_path / "broken") == plain.logged(tmp_path / "unbroken")


def fit_built_once(folder):
    built, chosen = [], settings(folder, shard=True, steps=10, learning_rate=0.3, export="best", eval_every=1)
    model = tk.build_once(tk.create_accelerator("fp32"), chosen, lambda: built.append(True) or models.gpt2())
    run = tk.Run(model, TRAIN, tk.CausalLM(), chosen, valid=VALID)
    results = run.fit()
    moments = sum(slots["exp_avg"].to_local().numel() for slots in run.optimizer.state.values())
    with tk.gathered(model):  # the ranks may then do different things
        ids = torch.tensor([[5, 6, 7]])
        written = model.eval().generate(ids, min_new_tokens=1, max_new_tokens=1 + 3 * run.accelerator.process_index)
    held = sum(weight.to_local().numel() for weight in model.parameters())
    return built, held, moments, results, written


@pytest.mark.slow
def test_one_rank_builds_each_holds_its_share_and_the_export_is_the_best_plain_model(tmp_path):
    first, second = launch(2, fit_built_once, tmp_path)
    total = sum(weight.numel() for weight in models.gpt2().parameters())
    assert (first[:3], second[:3]) == (([True], total / 2, total / 2), ([], total / 2, total / 2))

    results, exported = first[3], transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert exported.lm_head.weight is exported.transformer.wte.weight
    assert exported.config.architectures == ["GPT2LMHeadModel"]
    assert results["step"] == results["best_step"] < 10
    assert results["eval_loss"] == pytest.approx(plain.mean_loss(exported, VALID).item(), abs=1e-5)
    assert torch.equal(second[4], exported.generate(torch.tensor([[5, 6, 7]]), min_new_tokens=1, max_new_tokens=4))


class Branching(nn.Module):
    """`rare` is used by one example, and `never` by none."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 2))
        self.rare, self.never = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))

    def forward(self, x):
        y = self.layers(x)
        return (y * self.rare if x[0, 0] == 0 else y).square().sum(1)


def fit_branching(folder, shard):
    torch.manual_seed(0)
    model, temperature = Branching(), nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([{"params": model.parameters()}, {"params": [temperature]}], 0.1, 0.9, weight_decay=0.1)
    chosen = settings(folder, shard=shard, batch_size=2, micro_batch_size=1, steps=8)
    data = list(torch.arange(12.0).view(6, 2) / 10)
    tk.Run(model, data, lambda model, x: model(x) * temperature, chosen, optimizer=optimizer).fit()
    return plain.weights(model), temperature.detach()


def test_ones_own_module_and_optimizer_train_as_unsharded_with_unused_and_loose_weights(tmp_path):
    expected = fit_branching(tmp_path / "one", False)
    torch.testing.assert_close(launch(2, fit_branching, tmp_path / "split", True)[1], expected)
    assert (expected[0]["never"].tolist(), expected[0]["rare"].tolist() == [1, 1]) == ([1, 1], False)


def fit_with_average(folder, shard):
    """The in-place ReLU works on a view, and the average is put into the model for the export."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 5), nn.ReLU(inplace=True), nn.Linear(5, 1))
    average, data = torch.optim.swa_utils.AveragedModel(model), list(torch.randn(8, 3, 2))
    chosen = settings(folder, shard=shard, steps=4, micro_batch_size=None)
    run = tk.Run(model, data, lambda model, x: model(x).square().sum((1, 2)), chosen, state={"average": average})
    for batch in run:
        run.step(batch)
        average.update_parameters(model)
    with tk.gathered(average):
        averaged = {name.removeprefix("module."): value for name, value in average.state_dict().items() if "." in name}
    with tk.gathered(model):
        for name, weight in model.named_parameters():
            weight.data.copy_(averaged[name])
    return averaged, safetensors.torch.load_file(run.export() / "model.safetensors")


def test_an_average_is_sharded_alike_and_what_is_written_while_gathered_lasts(tmp_path):
    expected, _ = fit_with_average(tmp_path / "one", False)
    for found in launch(2, fit_with_average, tmp_path / "split", True)[1]:
        torch.testing.assert_close(found, dict(expected))


def train_as_configured(folder, variables):
    os.environ.update(FSDP2 | variables)
    return train(folder, steps=6)


@pytest.mark.slow
def test_the_launchers_fsdp2_config_is_honoured(tmp_path):
    variables = {"FSDP_RESHARD_AFTER_FORWARD": "false", "FSDP_ACTIVATION_CHECKPOINTING": "true"}
    launch(2, train_as_configured, tmp_path / "split", variables | {"FSDP_TRANSFORMER_CLS_TO_WRAP": "LlamaMLP"})
    train(tmp_path / "one", steps=6)
    assert plain.logged(tmp_path / "split") == pytest.approx(plain.logged(tmp_path / "one"), abs=1e-5)
    saved = json.loads((tmp_path / "split/config.json").read_text())
    assert (saved["shard"], saved["gradient_checkpointing"]) == (True, True)


@pytest.mark.parametrize(
    ("variables", "message"),
    [({"FSDP_VERSION": "1"}, "FSDP1"), ({"FSDP_OFFLOAD_PARAMS": "true"}, "fsdp_offload_params")],
)
def test_what_the_config_asks_in_vain_is_refused(tmp_path, variables, message):
    with pytest.raises(tk.ToolkitError, match=message):
        train_as_configured(tmp_path, variables)


def mistakes(folder):
    def own_loop():
        os.environ.update(FSDP2)
        accelerator = tk.create_accelerator("fp32")
        tk.backward(accelerator, accelerator.prepare(nn.Linear(1, 1)), [torch.ones(1, 1)], lambda m, x: m(x)[0])

    def skipping(**_):
        return transformers.OPTForCausalLM(transformers.OPTConfig(**models.SHAPE, ffn_dim=8, layerdrop=0.1))

    def choosing():
        heads, chosen = (
            nn.ModuleList([nn.Linear(1, 2), nn.Linear(1, 2)]),
            settings(folder.parent / "scored", shard=True),
        )
        tk.score_model(
            nn.Sequential(heads), [0, 0, 1, 1], lambda _, x: heads[x[0]](torch.ones(len(x), 1)).sum(1), chosen
        )

    cases = {
        "layerdrop is 0.1": lambda: train(folder, build=skipping, shard=True),
        "ran different blocks": choosing,
        "call toolkit.shard": own_loop,
        "names Absent": lambda: train_as_configured(folder, {"FSDP_TRANSFORMER_CLS_TO_WRAP": "Absent"}),
    }
    for message, case in cases.items():
        with pytest.raises(tk.ToolkitError, match=message):
            case()


def test_what_cannot_be_sharded_is_refused_before_anything_is_written(tmp_path):
    launch(2, mistakes, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_hybrid_sharding_follows_a_plain_loop_and_resumes_in_another_layout(tmp_path, optimizer):
    options = {"build": WELL_CONDITIONED, "optimizer": optimizer, "micro_batch_size": 1, "save_every": 20}
    batches = global_batches(launch(4, train, tmp_path, shard_group_size=2, stop_after=6, **options))
    batches |= global_batches([train(tmp_path, stop_after=17, **options)])
    batches |= global_batches(launch(4, train, tmp_path, shard_group_size=2, **options))
    for name, expected in plain_run(batches, optimizer).items():
        assert plain.logged(tmp_path, name) == pytest.approx(expected, abs=1e-5), name


def test_a_group_size_that_does_not_divide_the_processes_is_refused(tmp_path):
    for failure in outcomes(3, train, tmp_path, shard_group_size=2):
        assert "--shard-group-size 2 does not divide the 3 processes" in failure.message


def one_step_in_bf16(folder, build, shard):
    """The loss, the weights after it as `gathered` gives them, and their loss in fp32."""
    model = build()
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(1e-3)  # which bf16 cannot hold on a norm's 1
    chosen = settings(folder, shard=shard, steps=1, batch_size=4, precision="bf16", max_grad_norm=0, learning_rate=0.1)
    run = tk.Run(model, TRAIN, tk.CausalLM(), chosen, optimizer=torch.optim.SGD(model.parameters(), 0.1))
    (scores,) = map(run.step, run)
    with tk.gathered(model):
        weights = plain.weights(model)
    in_fp32 = tk.score_model(model, VALID, tk.CausalLM(), settings(folder / "scored", shard=shard))
    return scores.loss, weights, in_fp32["eval_loss"]


@pytest.mark.slow
@pytest.mark.parametrize("build", [models.llama, models.gpt2])
def test_gathering_in_half_precision_rounds_nothing_that_autocast_does_not(tmp_path, build):
    expected, found = (launch(2, one_step_in_bf16, tmp_path / str(shard), build, shard)[0] for shard in (False, True))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)
