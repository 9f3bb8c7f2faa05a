"""The promise on a CUDA device: `make test-gpu`."""

import json
import os

import pytest
import torch

import toolkit as tk
from tests.support import models, plain
from tests.support.processes import launch
from tests.support.runs import TRAIN, VALID, settings

pytestmark = pytest.mark.gpu


def train(folder, dropout=0.0, **changes):
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    model = models.gpt2(dropout)
    run = tk.Run(model, TRAIN, tk.CausalLM(), settings(folder, **changes), valid=VALID)
    assert run.accelerator.device.type == "cuda"
    assert (run.accelerator.scaler is not None) == (changes.get("precision") == "fp16")
    run.fit()
    return {name: value.cpu() for name, value in plain.weights(model).items()}, run.results


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_resumed_run_is_bit_identical(tmp_path, optimizer, precision):
    options = {"dropout": 0.3, "optimizer": optimizer, "precision": precision}
    launch(1, train, tmp_path / "broken", stop_after=7, **options)
    ((found, _),), ((expected, _),) = (launch(1, train, tmp_path / name, **options) for name in ("broken", "unbroken"))
    plain.assert_identical(found, expected)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_sharding_does_not_change_the_losses(tmp_path, optimizer):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    launch(1, train, tmp_path / "one", optimizer=optimizer)
    for shard, stop_after in [(True, 7), (False, 13), (True, None)]:
        launch(2, train, tmp_path / "many", optimizer=optimizer, shard=shard, stop_after=stop_after)
    assert plain.logged(tmp_path / "many") == pytest.approx(plain.logged(tmp_path / "one"), abs=1e-5)


def test_a_compiled_run_resumes_bit_identically_and_logs_its_utilisation(tmp_path):
    options = {"dropout": 0.3, "compile": True, "precision": "bf16"}
    launch(1, train, tmp_path / "broken", stop_after=7, **options)
    ((found, _),), ((expected, _),) = (launch(1, train, tmp_path / n, **options) for n in ("broken", "unbroken"))
    assert json.loads((tmp_path / "unbroken/config.json").read_text())["compile"]
    plain.assert_identical(found, expected)
    assert list(plain.logged(tmp_path / "unbroken", "mfu")) == list(range(1, 21))


def test_the_layout_does_not_change_the_losses(tmp_path):
    ((weights, results),) = launch(1, train, tmp_path / "one", micro_batch_size=7)
    launch(min(2, torch.cuda.device_count()), train, tmp_path / "many", micro_batch_size=1)
    assert plain.logged(tmp_path / "many") == pytest.approx(plain.logged(tmp_path / "one"), abs=1e-5)
    model = models.gpt2()
    model.load_state_dict(weights)
    assert results["eval_loss"] == pytest.approx(plain.mean_loss(model, VALID).item(), abs=1e-5)
