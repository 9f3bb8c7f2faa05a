"""`make gpu-check`, where its toy run on a CPU does not reach: on the emulated device, and when checks fail."""

import json
import multiprocessing
import os
import sys
import time

import pytest
import torch
import transformers

from benchmarks import memory
from benchmarks.gpu_check import __main__ as command
from benchmarks.gpu_check.parts import Check, run_part
from tests.support import cuda, processes


def wrongly_masked():
    from toolkit.models.attention import Band

    Band.mask = lambda band, length, device: torch.ones(length, length, device=device).bool()


def check(output, set_up, *names):
    """Run only the named checks of the fast paths, and the recipes as if `datasets` were missing."""
    parts_for = command.parts_for

    def fewer(*args, **options):
        parts = parts_for(*args, **options)
        return parts | {"fast-paths": [check for check in parts["fast-paths"] if check.name in names]}

    command.parts_for, command.context_for = fewer, lambda _: multiprocessing.get_context("fork")
    sys.modules["datasets"] = None
    return command.main(["--toy", "--output", str(output), "--only", "fast-paths" if names else "recipes"], set_up)


@pytest.mark.slow
def test_the_checks_that_need_cuda_pass_and_parts_add_up_in_one_file(tmp_path):
    output = tmp_path / "out.json"
    assert cuda.launch(1, check, output, None, "fp16", "waits") == cuda.launch(1, check, output, None) == [0]
    found = json.loads(output.read_text())
    statuses = {name: outcome["status"] for part in found["parts"].values() for name, outcome in part.items()}
    assert statuses == {"fp16": "passed", "waits": "passed", "all": "skipped"}
    assert (found["machine"]["device"], found["parts"]["fast-paths"]["waits"]["packed"]) == ("Emulated CUDA device", 2)


@pytest.mark.slow
def test_a_broken_fast_path_fails_its_check_and_the_command(tmp_path):
    assert cuda.launch(1, check, tmp_path / "out.json", wrongly_masked, "fp32") == [1]
    outcome = json.loads((tmp_path / "out.json").read_text())["parts"]["fast-paths"]["fp32"]
    assert "A fast path was not taken" in outcome["error"]


def misbehave(_folder, how):
    yield {"began": how}
    if how == "crash":
        os._exit(3)
    if how == "raise":
        raise ValueError("wrong")
    time.sleep(600 * (how == "hang"))


@pytest.mark.slow
def test_a_check_that_raises_crashes_or_hangs_costs_only_itself_and_keeps_its_findings():
    ways = ("crash", "raise", "hang", "work")
    processes.launch(1, time.sleep, 0)  # The server's start would count towards the time.
    checks = [Check(how, f"{__name__}:misbehave", {"how": how}) for how in ways]
    outcomes = dict(run_part(checks, 12, processes.CONTEXT))
    expected = ["Its process ended with status 3.", "ValueError: wrong", "It ran out of time.", None]
    assert [(outcomes[how]["began"], outcomes[how].get("error")) for how in ways] == [*zip(ways, expected, strict=True)]


@pytest.mark.slow
def test_the_estimate_of_memory_counts_the_weights_and_raises_on_a_full_card():
    shape = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4, "num_hidden_layers": 4}
    config = transformers.LlamaConfig(vocab_size=512, **shape)
    large, small = (memory.Card(memory.CONTEXT + size, torch.bfloat16) for size in (memory.GIB, 0))
    found = memory.estimate(config, large, length=64)
    linear, adapter = 4 * 256 * (4 * 256 + 3 * 1024), 4 * 16 * (11 * 256 + 3 * 1024)
    expected = linear / 2 + linear / 64 * 4 + 4 * adapter + 2 * (2 * 512 + 9) * 256
    assert found["Weights"] * memory.GIB == pytest.approx(expected, rel=1e-3)
    assert found["Training"] > found["Evaluation"] > found["Weights"]
    with pytest.raises(torch.OutOfMemoryError):
        memory.estimate(config, small, length=64)


def test_targets_ask_for_speed_memory_and_utilisation_together():
    def met(speed, memory, mfu):
        ours = {"tokens_per_second": speed, "peak_mib": memory, "mfu": mfu}
        tuned = {"tokens_per_second": 100, "peak_mib": 100, "mfu": 0.3}
        found = command.against_targets({"pretrain-350m": {"toolkit": ours, "tuned": tuned}})
        return found["pretrain-350m"]["met"]

    assert [met(120, 100, 0.4), met(119, 100, 0.4), met(120, 101, 0.4), met(120, 100, 0.39)] == [
        True,
        False,
        False,
        False,
    ]
