"""`make gpu-check`, at toy size on the emulated device."""

import json
import os
import sys
import time

import pytest
import torch

from benchmarks.gpu_check import __main__ as command
from benchmarks.gpu_check.parts import Part, run_parts
from tests.support import cuda, processes


def as_on_a_gpu_image():
    sys.modules.update(dict.fromkeys(["chardet", "datasets", "evaluate", "seqeval", "rouge_score", "openpyxl"]))
    cuda.emulate()


def wrongly_masked():
    from toolkit.models.attention import Band

    as_on_a_gpu_image()
    Band.mask = lambda band, length, device: torch.ones(length, length, device=device).bool()


def check(set_up, *words):
    return command.main(["--toy", "--no-compile", "--minutes", "12", *words], set_up=set_up)


@pytest.mark.slow
def test_every_part_passes_and_is_in_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "PATIENCE", 10 * processes.PATIENCE)
    words = [
        "--output",
        str(tmp_path / "out.json"),
        "--only",
        "bf16",
        "fp16",
        "waits",
        "125m, toolkit",
        "lora",
    ]
    (status,) = cuda.launch(1, check, as_on_a_gpu_image, *words)
    found = json.loads((tmp_path / "out.json").read_text())
    assert {name: part for name, part in found["parts"].items() if part["status"] != "passed"} == {}
    assert (status, len(found["parts"]), found["machine"]["device"]) == (0, 9, "Emulated CUDA device")
    assert found["parts"]["waits"]["packed"] == 2
    ours, tuned = (found["parts"][f"lora, {name}"]["tokens_per_second"] for name in ("toolkit", "tuned"))
    assert found["targets"]["lora"]["speed_over_tuned"] == pytest.approx(ours / tuned)


@pytest.mark.slow
def test_a_broken_fast_path_fails_its_part_and_the_command(tmp_path):
    words = ["--output", str(tmp_path / "out.json"), "--only", "fast paths, fp32"]
    assert cuda.launch(1, check, wrongly_masked, *words) == [1]
    assert "A fast path was not taken" in json.loads((tmp_path / "out.json").read_text())["parts"][words[-1]]["error"]


def misbehave(_folder, how):
    if how == "crash":
        os._exit(3)
    if how == "raise":
        raise ValueError("wrong")
    time.sleep(600 * (how == "hang"))
    return {"how": how}


def take_a_turn(folder, how):
    yield None
    yield misbehave(folder, how)


@pytest.mark.slow
def test_a_part_that_raises_crashes_or_hangs_costs_only_itself():
    ways, outcomes = ("crash", "raise", "work", "hang"), {}
    parts = [
        Part(f"{kind} {how}", f"{__name__}:{kind}", {"how": how})
        for kind in ("misbehave", "take_a_turn")
        for how in ways
    ]
    processes.start_server()
    run_parts(parts, outcomes.__setitem__, at_once=3, seconds=20, context=processes.CONTEXT)
    expected = ["Its process ended with status 3.", "ValueError: wrong", None, "It ran out of time."]
    assert [outcomes[part.name].get("error") for part in parts] == expected * 2


def test_targets_ask_for_speed_memory_and_utilisation_together():
    def met(speed, memory, mfu):
        ours = {"tokens_per_second": speed, "peak_mib": memory, "mfu": mfu}
        tuned = {"tokens_per_second": 100, "peak_mib": 100, "mfu": 0.3}
        found = command.against_targets({"pretrain-350m, toolkit": ours, "pretrain-350m, tuned": tuned})
        return found["pretrain-350m"]["met"]

    assert [met(120, 100, 0.4), met(119, 100, 0.4), met(120, 101, 0.4), met(120, 100, 0.39)] == [
        True,
        False,
        False,
        False,
    ]
