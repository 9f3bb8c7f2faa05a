"""With --deterministic, the process count changes no bit."""

import json

import pytest
import torch
import torch.nn.functional as F

import toolkit as tk
from tests.support import models, plain, tasks
from tests.support.processes import launch
from tests.support.runs import TRAIN, settings, train
from tests.support.text import prose

slow = pytest.mark.slow


def odd_gpt2(dropout):
    """No shard of its weights is a whole number of a CPU's vectors."""
    return models.gpt2(dropout, n_embd=22, vocab_size=67)


def assert_same_bits(first, second):
    plain.assert_same_run(first, second)
    assert plain.logged(first, "grad_norm") == plain.logged(second, "grad_norm")
    scores = [json.loads((folder / "results.json").read_text()) for folder in (first, second)]
    scores = [{name: value for name, value in found.items() if name.startswith("eval_")} for found in scores]
    assert scores[0] == scores[1] != {}


def gradient_of_first_batch(folder, **changes):
    model = models.gpt2()
    chosen = settings(folder, batch_size=len(TRAIN), deterministic=True, fast_paths=False, **changes)
    run = tk.Run(model, TRAIN, tk.CausalLM(), chosen)
    window = next(iter(run))
    run.backward(window)
    gradients = {name: weight.grad for name, weight in model.named_parameters()}
    return list(window), {name: getattr(found, "full_tensor", found.clone)() for name, found in gradients.items()}


@pytest.mark.parametrize("shard", [False, True])
def test_the_gradient_has_the_bits_of_plain_accumulation(tmp_path, shard):
    batches, _ = gradient_of_first_batch(tmp_path / "one")
    model = models.gpt2()
    for batch in batches:
        logits = model(batch["input_ids"]).logits
        F.cross_entropy(logits.flatten(0, 1), batch["shift_labels"].flatten(), reduction="sum").backward()
    count = sum(len(example["input_ids"]) - 1 for example in TRAIN)
    expected = {name: gradient * (1 / count) for name, gradient in plain.gradients(model).items()}
    for _, found in launch(3, gradient_of_first_batch, tmp_path / "three", shard=shard):
        plain.assert_identical(found, expected)


@slow
@pytest.mark.parametrize(
    ("optimizer", "precision", "shard"), [("adamw", "fp32", True), ("muon", "bf16", True), ("muon", "fp16", False)]
)
def test_a_run_that_changes_its_process_count_ends_on_the_bits_of_one(tmp_path, optimizer, precision, shard):
    """With the default micro-batch size, which would otherwise follow the count."""
    options = {"build": odd_gpt2, "dropout": 0.3, "optimizer": optimizer, "precision": precision, "steps": 8}
    options |= {"deterministic": True, "micro_batch_size": None, "shard": shard, "batch_size": 11}
    train(tmp_path / "one", **options)
    for processes, stop_after in [(3, 3), (2, 6), (4, None)]:
        launch(processes, train, tmp_path / "many", stop_after=stop_after, **options)
    assert_same_bits(tmp_path / "one", tmp_path / "many")


@slow
@pytest.mark.parametrize(("processes", "layout"), [(8, {}), (4, {"shard_group_size": 2}), (3, {"shard": True})])
def test_many_micro_batches_have_the_bits_of_one_process(tmp_path, processes, layout):
    options = {"build": odd_gpt2, "dropout": 0.3, "steps": 5, "batch_size": 19, "micro_batch_size": 1}
    train(tmp_path / "one", deterministic=True, **options)
    launch(processes, train, tmp_path / "many", deterministic=True, **options, **layout)
    assert_same_bits(tmp_path / "one", tmp_path / "many")


@slow
def test_without_the_flag_the_bits_differ(tmp_path):
    """Or the tests above would show nothing."""
    options = {"build": odd_gpt2, "dropout": 0.3, "steps": 5}
    _, one, _ = train(tmp_path / "one", **options)
    (_, many, _), *_ = launch(3, train, tmp_path / "many", **options)
    assert not all(torch.equal(one[name], many[name]) for name in one)  # A loss can round such a difference away.


def threads_of_a_run(folder, **changes):
    torch.set_num_threads(2)
    train(folder, deterministic=True, **changes)
    return torch.get_num_threads()


def test_threads_are_one_unless_given_and_a_resume_keeps_them(tmp_path):
    assert threads_of_a_run(tmp_path / "default", stop_after=1) == 1
    assert threads_of_a_run(tmp_path / "given", stop_after=1, threads=3) == 3
    assert threads_of_a_run(tmp_path / "given", stop_after=2) == 3


@slow
@pytest.mark.parametrize("name", tasks.RECIPES)
def test_each_finetuning_recipe_exports_the_same_file(tmp_path, name):
    lora = name in ("finetune", "classify")
    values = tasks.workplace(name, tmp_path) | {"deterministic": True, "dropout": 0.1, "steps": 4}
    values |= {"lora_rank": 2, "lora_dropout": 0.1, "precision": "bf16"} if lora else {}
    tasks.run(name, values, output_dir=tmp_path / "one", cache_dir=tmp_path / "cache of one")
    launch(3, tasks.run, name, values, output_dir=tmp_path / "many", shard=not lora)
    assert_same_bits(tmp_path / "one", tmp_path / "many")
    (weights,) = (tmp_path / "one/model").glob("*.safetensors")
    assert weights.read_bytes() == (tmp_path / "many/model" / weights.name).read_bytes()


def pretrain(**values):
    from recipes import pretrain

    return pretrain.main(pretrain.Settings(**values))


@slow
def test_a_mixture_of_streams_has_the_bits_of_one_process(tmp_path):
    files = [
        tasks.write_jsonl(tmp_path / f"{name}.jsonl", [{"text": prose(30, (name, n).__repr__())} for n in range(60)])
        for name in "ab"
    ]
    values = {"model": tasks.save_model("finetune", tmp_path / "base"), "data": files, "weights": [2, 1]}
    values |= {"streaming": True, "max_length": 32, "batch_size": 7, "micro_batch_size": 2, "steps": 6}
    values |= {"pretrained": True, "deterministic": True, "log_every": 1, "precision": "fp32"}
    pretrain(**values, output_dir=tmp_path / "one")
    launch(3, pretrain, **values, output_dir=tmp_path / "many", stop_after=3)
    launch(2, pretrain, **values, output_dir=tmp_path / "many")
    assert_same_bits(tmp_path / "one", tmp_path / "many")
    assert plain.logged(tmp_path / "one", "loss_a") == plain.logged(tmp_path / "many", "loss_a")


def gradients_of_two_models():
    accelerator = tk.create_accelerator("fp32")
    torch.manual_seed(0)
    body, head = accelerator.prepare(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
    window = list(torch.randn(4, 3, 2))[accelerator.process_index :: accelerator.num_processes]
    tk.backward(accelerator, body, window, lambda model, x: head(model(x))[:, 0].square(), ordered=True)
    return [weight.grad for model in (body, head) for weight in model.parameters()]


def test_a_second_prepared_model_gets_its_whole_gradient():
    torch.manual_seed(0)
    both = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
    expected = torch.autograd.grad(both(torch.randn(4, 3, 2)).square().mean(), list(both.parameters()))
    torch.testing.assert_close(launch(2, gradients_of_two_models)[0], list(expected))
