import math
import re
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support import tasks
from tests.support.processes import ROOT
from tests.support.text import prose
from toolkit.cli.check.script import Script
from toolkit.cli.main import main

PLANTED, FOREIGN = (Path(__file__).with_name(name) for name in ("planted.py", "foreign.py"))
REPEAT, MICRO, PROCESSES, RESUME = (
    "The same command again",
    "Another micro-batch size",
    "Two processes",
    "Killed and resumed",
)
BF16 = "bf16 against fp32"
LAUNCH, BITS = "As you would launch it", "With --deterministic"
PASSES = dict.fromkeys([REPEAT, MICRO, PROCESSES, LAUNCH, BITS, RESUME], "agrees") | {BF16: "info"}


@pytest.fixture
def check(quick_processes, tmp_path, monkeypatch, capsys):
    """Runs the command, and returns its exit status, each comparison's result, and each one's detail."""
    (tmp_path / "scratch").mkdir()
    in_scratch = SimpleNamespace(mkdtemp=partial(tempfile.mkdtemp, dir=tmp_path / "scratch"))
    monkeypatch.setattr("toolkit.cli.check.command.tempfile", in_scratch)
    monkeypatch.chdir(tmp_path)

    def run(*words):
        status = 0
        try:
            main(["check", *map(str, words)])
        except SystemExit as ending:
            status = ending.code
        print(shown := capsys.readouterr().out)
        rows = re.findall(r"^(\S.{24}) (agrees|DIFFERS|FAILS|waived|skipped|info) +(.*(?:\n {35}.*)*)", shown, re.M)
        results = {name.strip(): result for name, result, _ in rows}
        return status, results, {name.strip(): " ".join(detail.split()) for name, _, detail in rows}

    return run


def as_flags(values):
    listed = {name: value if isinstance(value, list) else [value] for name, value in values.items()}
    return [word for name, items in listed.items() for word in (f"--{name}", *items)]


@pytest.mark.slow
@pytest.mark.parametrize("name", [*tasks.EVERY_RECIPE, "pretrain"])
def test_every_recipe_passes(name, check, tmp_path):
    if name == "pretrain":
        (tmp_path / "text.txt").write_text(prose(2000), encoding="utf-8")
        values = {"data": "text.txt", "max_length": 16, "vocab_size": 280, "batch_size": 5}
    else:
        values = tasks.workplace(name, tmp_path) | {"micro_batch_size": 4}
        values |= {"lora_rank": 2, "lora_dropout": 0.1} if name == "finetune" else {}
        values |= {"updates_per_rollout": 2} if name == "grpo" else {}
    dropout = [] if name in ("grpo", "images") else ["--dropout", 0.1]
    status, results, details = check(name, *as_flags(values), *dropout)
    assert (status, results) == (0, PASSES)
    assert details[RESUME].endswith("losses are identical, and so are the weights")


@pytest.mark.slow
def test_a_right_script_passes_whatever_its_flags_and_config_ask_and_leaves_nothing(check, tmp_path):
    (tmp_path / "real.yaml").write_text("overwrite: true\npush_to_hub: me/model\nlog_with: [wandb]\nepochs: 9")
    flags = ["--config", "real.yaml", "--output_dir=mine", "--epochs", 100, "--stop-after", 1, "--overwrite"]
    status, results, details = check(PLANTED, *flags)
    assert (status, results) == (0, PASSES)
    assert 1e-5 < float(details[BF16].split()[-1]) < 0.1
    assert not (tmp_path / "mine").exists()
    assert not list(tmp_path.glob("scratch/toolkit-check-*"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "failing", "detail"),
    [
        ("mean of means", [MICRO, LAUNCH], r"step 1: loss is"),
        ("in-batch negatives", [MICRO, LAUNCH], r"step 1: loss is"),
        ("sampled score", [MICRO, LAUNCH], r"step 3: eval_error is"),
        ("lost scale", [RESUME], r"step [3-8]: loss is"),
        ("lost average", [RESUME], r"the last weights differ"),
        ("per-rank score", [PROCESSES, LAUNCH, BITS], r"step 3: eval_error is"),
    ],
)
def test_a_planted_fault_is_caught_by_its_comparisons_alone(fault, failing, detail, check, tmp_path):
    status, results, details = check(PLANTED, "--fault", fault)
    assert (status, results) == (1, PASSES | dict.fromkeys(failing, "DIFFERS"))
    assert re.search(detail, details[failing[0]])
    (kept,) = tmp_path.glob("scratch/toolkit-check-*")
    assert (kept / "first/run/metrics.jsonl").exists()
    assert not list(kept.rglob("checkpoints"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "waived", "status", "results"),
    [
        ("sampled score", ["eval_err*"], 0, ["waived", "waived"]),
        ("mean of means", ["eval_err*", "launch"], 1, ["DIFFERS", "waived"]),
    ],
)
def test_a_waiver_lets_only_what_it_names_pass(fault, waived, status, results, check):
    found = check(*(f"--waive={name}" for name in waived), PLANTED, "--fault", fault)
    assert found[:2] == (status, PASSES | dict(zip([MICRO, LAUNCH], results, strict=True)))


def test_an_unseeded_shuffle_is_not_blamed_on_a_layout(check):
    status, results, details = check(PLANTED, "--fault", "unseeded shuffle")
    assert (status, results) == (1, dict.fromkeys(PASSES, "skipped") | {REPEAT: "DIFFERS"})
    assert re.match(r"step 1: loss is", details[REPEAT])


@pytest.mark.slow
def test_a_hang_ends_in_a_verdict(check, monkeypatch):
    launch = Script.launch

    def impatient(*args, seconds, processes=1, **options):
        assert seconds < math.inf or processes == 1
        launch(*args, seconds=2 if processes > 1 else seconds, processes=processes, **options)

    monkeypatch.setattr(Script, "launch", impatient)
    status, results, details = check(PLANTED, "--fault", "hang")
    assert (status, results[PROCESSES]) == (1, "FAILS")
    assert "a call that one process skips" in details[PROCESSES]


@pytest.mark.parametrize(
    ("fault", "result", "detail"),
    [
        ("none", "agrees", "killed after step 5; losses are identical"),
        ("no resume", "FAILS", "began again from the start"),
        ("uncut log", "DIFFERS", "step 5 is logged twice"),
    ],
)
def test_a_script_that_knows_nothing_of_the_toolkit_is_checked_as_far_as_its_flags_go(fault, result, detail, check):
    status, results, details = check(FOREIGN, "--fault", fault)
    assert results == PASSES | {RESUME: result, BITS: "skipped", BF16: "skipped", "Evaluation scores": "skipped"}
    assert status == (fault != "none")
    assert detail in details[RESUME]
    assert details[MICRO].startswith("1 against 2")
    assert details[BF16] == "the script has no --precision"


@pytest.mark.slow
def test_the_manuals_custom_loss_passes_in_a_copy(check, tmp_path):
    page = (ROOT / "docs/adapting.md").read_text(encoding="utf-8")
    loss, change = (re.search(rf"```{kind}\n(.*?)```", page, re.S)[1] for kind in ("python", "diff"))
    main(["copy", "classify", "focal.py"])
    source = (tmp_path / "focal.py").read_text(encoding="utf-8").replace("@dataclass", f"{loss}\n\n@dataclass")
    for hunk in change.split("@@\n"):
        old, new = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] != other) for other in "+-")
        assert old in source
        source = source.replace(old, new)
    (tmp_path / "focal.py").write_text(source, encoding="utf-8")
    assert check("focal.py", *as_flags(tasks.workplace("classify", tmp_path)), "--gamma", 1.5)[:2] == (0, PASSES)


@pytest.mark.parametrize(
    ("source", "words", "message"),
    [
        (None, ["missing.py"], "There is no file missing.py"),
        (None, ["--steps", 3, PLANTED], "--steps must be at least 7"),
        (None, ["--seed", 1, PLANTED], "A script's flags go after the script"),
        (None, [PLANTED, "--tolerance", 0.1], "Put it before the script"),
        (None, ["classify", "--preview"], "With --preview, nothing is trained"),
        (None, [PLANTED, "--fualt", "x"], "before any comparison:\nError: Unknown argument --fualt"),
        ("print('--steps')", ["s.py"], "The check needs --output-dir"),
        ("import not_there", ["s.py"], "No module named 'not_there'"),
        ("print('--steps --output-dir')", ["s.py"], "logged 0 finite losses"),
    ],
)
def test_what_cannot_be_checked_is_an_error_that_says_why(source, words, message, check, tmp_path):
    (tmp_path / "s.py").write_text(source or "")
    status, results, _ = check(*words)
    assert message in status
    assert not results
