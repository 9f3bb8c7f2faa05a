"""Every recipe on the emulated device: it starts offline, resumes bit for bit, and does not wait inside a step."""

import shutil
from contextlib import redirect_stderr
from functools import partialmethod
from io import StringIO
from unittest import mock

import pytest
import safetensors.torch
import torch

import toolkit as tk
from recipes import pretrain
from tests.support import cuda, plain, tasks
from tests.support.processes import launch
from tests.support.text import prose

pytestmark = pytest.mark.slow

RECIPES = tasks.EVERY_RECIPE | {"pretrain": pretrain, "mlm": pretrain}
LAYOUTS = {"one rank": (1, {}), "DDP": (2, {}), "FSDP2": (2, {"shard": True})}
# Each precision meets each layout. Only the two main recipes run on one rank here, since the next test has them all.
CASES = [("pretrain", "fp16", "one rank"), ("pretrain", "bf16", "DDP"), ("pretrain", "fp16", "FSDP2")]
CASES += [("finetune", "bf16", "one rank"), ("finetune", "fp16", "DDP"), ("finetune", "bf16", "FSDP2")]
for name in ("mlm", "tag", "preference"):
    CASES += [(name, "fp16", "DDP"), (name, "bf16", "FSDP2")]
for name in ("classify", "seq2seq"):
    CASES += [(name, "bf16", "DDP"), (name, "fp16", "FSDP2")]
CASES += [("distill", "bf16", "FSDP2"), ("images", "bf16", "DDP"), ("reward", "bf16", "DDP")]
STEPS = {"steps": 3, "batch_size": 6, "micro_batch_size": 2, "eval_limit": 2, "final_eval_limit": 2, "eval_every": 0}
WAITS = {"bf16": 2, "fp16": 5}  # the loss and the gradient's norm; and under a scaler its divisor, and its scale twice


def workplace(name, folder, precision):
    """Half of the runs have LoRA, or a stream."""
    if name in tasks.EVERY_RECIPE:
        own = {"lora_rank": 2} if precision == "bf16" else {}
        own |= {"max_new_tokens": 2} if name in ("finetune", "seq2seq") else {}
        values = tasks.workplace(name, folder)
        if name in ("finetune", "distill"):  # a base that stops at <end> already, so that its head has no rows to train
            tasks.save_model(name, folder / "base", tasks.decoder(eos_token_id=[257, 261]))
        return values | STEPS | own | {"precision": precision}
    texts = [{"text": prose(1 + number % 3, number)} for number in range(40)]
    values = {"data": tasks.write_jsonl(folder / "train.jsonl", texts), "streaming": precision == "fp16"}
    values |= {"eval_data": tasks.write_jsonl(folder / "valid.jsonl", [{"text": prose(9)}]), "max_length": 16}
    values |= {"model": tasks.save_model("classify" if name == "mlm" else name, folder / "base"), "pretrained": True}
    values |= {"objective": "mlm", "mask_probability": 0.5} if name == "mlm" else {}
    return values | STEPS | {"precision": precision, "log_every": 1}


def run_recipe(name, values):
    """The waits in its second step, with those in making that step's batch, and its notes."""
    waits, step = {}, tk.Run.step

    def counted(run, batch):
        scores = step(run, batch)
        waits[run.steps_done] = list(cuda.waits)
        cuda.waits.clear()
        return scores

    tk.Run.step = counted
    with redirect_stderr(StringIO()) as notes:
        RECIPES[name].main(RECIPES[name].Settings(**values))
    tk.Run.step = step
    return waits.get(2), notes.getvalue()


def unbroken_and_resumed(name, values, folder):
    found = run_recipe(name, values | {"output_dir": folder / "unbroken", "keep_every": 2})
    with tk.main_first(tk.create_accelerator()):
        if not (folder / "broken").exists():
            shutil.copytree(folder / "unbroken", folder / "broken", ignore=shutil.ignore_patterns("step-3", "model"))
    run_recipe(name, values | {"output_dir": folder / "broken"})
    return found


def exported(folder):
    (path,) = (folder / "model").glob("*.safetensors")
    return safetensors.torch.load_file(path)


@pytest.mark.parametrize(("name", "precision", "layout"), CASES)
def test_a_recipe_resumes_bit_identically_and_waits_only_after_its_passes(name, precision, layout, tmp_path):
    processes, options = LAYOUTS[layout]
    values = workplace(name, tmp_path, precision) | options | {"deterministic": processes == 1}
    ranks = cuda.launch(processes, unbroken_and_resumed, name, values, tmp_path)
    assert (tmp_path / "broken/checkpoints/step-3").exists()
    assert plain.logged(tmp_path / "broken") == plain.logged(tmp_path / "unbroken")
    plain.assert_identical(exported(tmp_path / "broken"), exported(tmp_path / "unbroken"))
    # A scaler reads once more in a step that overflows, and for Muon, which is not fused.
    one_more = precision == "fp16" and (
        RECIPES[name] is pretrain or 2 in plain.logged(tmp_path / "unbroken", "skipped")
    )
    for waits, notes in ranks:
        assert "slower" not in notes
        assert len(waits) == WAITS[precision] + one_more, waits
        assert {wait.split()[2].partition(":")[0] for wait in waits} == {"loss.py", "gradients.py"}


def run_with_a_large_epsilon(name, values):
    """With AdamW's usual epsilon, a weight whose gradient is nearly zero gets a full step from rounding alone."""
    with mock.patch.object(torch.optim.AdamW, "__init__", partialmethod(torch.optim.AdamW.__init__, eps=1e-4)):
        return run_recipe(name, values)


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_gets_the_losses_of_a_cpu(name, tmp_path):
    values = workplace(name, tmp_path, "fp32") | {"dropout": 0.0, "micro_batch_size": 3}
    cuda.launch(1, run_with_a_large_epsilon, name, values | {"output_dir": tmp_path / "cuda"})
    launch(1, run_with_a_large_epsilon, name, values | {"output_dir": tmp_path / "cpu"})
    for score in ("loss", "eval_loss"):
        assert plain.logged(tmp_path / "cuda", score) == pytest.approx(plain.logged(tmp_path / "cpu", score), abs=1e-5)


def precision_of_sample(values):
    seen = []
    pretrain.sample = lambda *_: seen.append(torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"))
    pretrain.main(pretrain.Settings(**values))
    return [str(dtype) for dtype in seen]


def test_the_sample_after_pretraining_is_generated_in_the_runs_precision(tmp_path):
    values = workplace("pretrain", tmp_path, "bf16") | {"output_dir": tmp_path / "run", "steps": 1}
    assert cuda.launch(1, precision_of_sample, values) == [["torch.bfloat16"]]
