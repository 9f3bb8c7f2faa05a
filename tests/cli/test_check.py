import re
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support import tasks
from tests.support.processes import ROOT
from tests.support.text import prose
from toolkit.cli.check import COMPARISONS, Script
from toolkit.cli.main import main

PLANTED, FOREIGN = (Path(__file__).with_name(name) for name in ("planted.py", "foreign.py"))
KEYS = {title: key for key, (title, _) in COMPARISONS.items()}
PASSES = dict.fromkeys(COMPARISONS, "agrees")


@pytest.fixture
def check(quick_processes, tmp_path, monkeypatch, capsys):
    """Runs the command, and returns its exit status, each comparison's result, and each one's detail.

    Each comparison takes one to three launches, so a test names those that it needs in `only`.
    """
    (tmp_path / "scratch").mkdir()
    in_scratch = SimpleNamespace(mkdtemp=partial(tempfile.mkdtemp, dir=tmp_path / "scratch"))
    monkeypatch.setattr("toolkit.cli.check.tempfile", in_scratch)
    monkeypatch.chdir(tmp_path)

    def run(*words, only=tuple(COMPARISONS)):
        monkeypatch.setattr("toolkit.cli.check.COMPARISONS", {key: COMPARISONS[key] for key in only})
        status = 0
        try:
            main(["check", *map(str, words)])
        except SystemExit as ending:
            status = ending.code
        print(shown := capsys.readouterr().out)
        rows = re.findall(r"^(\S.{24}) (agrees|DIFFERS|FAILS|waived|skipped) +(.*(?:\n {35}.*)*)", shown, re.M)
        rows = [(KEYS.get(title.strip(), title.strip()), result, detail) for title, result, detail in rows]
        return status, {key: result for key, result, _ in rows}, {key: detail for key, _, detail in rows}

    return run


def as_flags(values):
    listed = {name: value if isinstance(value, list) else [value] for name, value in values.items()}
    return [word for name, items in listed.items() for word in (f"--{name}", *items)]


@pytest.mark.slow
@pytest.mark.parametrize("name", [*tasks.EVERY_RECIPE, "pretrain"])
def test_every_recipe_passes(name, check, tmp_path):
    """The tests in `tests/recipes` cover each recipe's resumes and its runs with --deterministic.

    For `tasks.RECIPES`, they also compare every score between micro-batch sizes.
    """
    if name == "pretrain":
        (tmp_path / "text.txt").write_text(prose(2000), encoding="utf-8")
        values = {"data": "text.txt", "max_length": 16, "vocab_size": 280, "batch_size": 5}
    else:
        values = tasks.workplace(name, tmp_path) | {"micro_batch_size": 4}
        values |= {"lora_rank": 2, "lora_dropout": 0.1} if name == "finetune" else {}
        values |= {"updates_per_rollout": 2} if name == "grpo" else {}
    dropout = [] if name in ("grpo", "images") else ["--dropout", 0.1]
    only = ["processes"] if name in tasks.RECIPES else ["micro-batch-size", "processes"]
    assert check(name, *as_flags(values), *dropout, only=only)[:2] == (0, dict.fromkeys(only, "agrees"))


@pytest.mark.slow
def test_a_right_script_passes_whatever_its_flags_and_config_ask_and_leaves_nothing(check, tmp_path):
    (tmp_path / "real.yaml").write_text("overwrite: true\npush_to_hub: me/model\nlog_with: [wandb]\nepochs: 9")
    flags = ["--config", "real.yaml", "--output_dir=mine", "--epochs", 100, "--stop-after", 1, "--overwrite"]
    status, results, details = check(PLANTED, *flags)
    assert (status, results) == (0, PASSES)
    assert details["resume"].endswith("losses are identical, and so are the weights")
    assert not (tmp_path / "mine").exists()
    assert not list(tmp_path.glob("scratch/toolkit-check-*"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "comparison", "detail"),
    [
        ("mean of means", "micro-batch-size", r"step 1: loss is"),
        ("per-rank score", "processes", r"step 3: eval_error is"),
        ("follows the process count", "launch", r"its own micro-batch size.*step 2: loss is"),
        ("rounding", "deterministic", r"step [2-8]: \w+ is"),
        ("lost scale", "resume", r"step [3-8]: loss is"),
        ("lost average", "resume", r"the last weights differ"),
    ],
)
def test_each_comparison_catches_a_planted_fault(fault, comparison, detail, check, tmp_path):
    status, results, details = check(PLANTED, "--fault", fault, only=[comparison])
    assert (status, results) == (1, {comparison: "DIFFERS"})
    assert re.search(detail, details[comparison])
    (kept,) = tmp_path.glob("scratch/toolkit-check-*")
    assert (kept / "first/run/metrics.jsonl").exists()
    assert not list(kept.rglob("checkpoints"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "waived", "status", "results"),
    [
        ("sampled score", ["eval_err*"], 0, {"micro-batch-size": "waived"}),
        ("mean of means", ["eval_err*", "launch"], 1, {"micro-batch-size": "DIFFERS", "launch": "waived"}),
    ],
)
def test_a_waiver_lets_only_what_it_names_pass(fault, waived, status, results, check):
    found = check(*(f"--waive={name}" for name in waived), PLANTED, "--fault", fault, only=results)
    assert found[:2] == (status, results)


@pytest.mark.slow
def test_an_unseeded_shuffle_is_not_blamed_on_a_layout(check):
    status, results, details = check(PLANTED, "--fault", "unseeded shuffle")
    assert (status, results) == (1, dict.fromkeys(PASSES, "skipped") | {"repeat": "DIFFERS"})
    assert details["repeat"].startswith("step 1: loss is")


@pytest.mark.slow
def test_a_hang_is_a_failure(check, monkeypatch):
    train = Script.train

    def impatient(script, *args, processes=1, **options):
        if processes > 1:
            assert script.patience < 3600
            script.patience = 2
        return train(script, *args, processes=processes, **options)

    monkeypatch.setattr(Script, "train", impatient)
    status, results, details = check(PLANTED, "--fault", "hang", only=["processes"])
    assert (status, results) == (1, {"processes": "FAILS"})
    assert details["processes"].startswith("It printed nothing")


def test_a_script_that_knows_nothing_of_the_toolkit_is_checked_as_far_as_its_flags_go(check):
    status, results, details = check(FOREIGN)
    assert (status, results) == (0, PASSES | dict.fromkeys(["deterministic", "Evaluation scores"], "skipped"))
    assert details["resume"] == "killed after step 5; losses are identical"
    assert details["micro-batch-size"].startswith("1 against 2")


def test_a_script_needs_only_a_folder_and_a_number_of_steps(check, tmp_path):
    source = re.sub(r'add_argument\("--(micro_batch_size|save_every)".*', r"set_defaults(\1=2)", FOREIGN.read_text())
    (tmp_path / "bare.py").write_text(source.replace("time.sleep(60)", "pass"))
    status, results, details = check(tmp_path / "bare.py")
    assert status == 0
    assert [key for key, result in results.items() if result == "agrees"] == ["repeat", "processes"]
    assert details["micro-batch-size"] == details["launch"] == "the script has no --micro-batch-size"
    assert details["resume"] == "the script has no --save-every"


@pytest.mark.parametrize(
    ("fault", "result", "detail"),
    [
        ("no resume", "FAILS", "began again from the start"),
        ("uncut log", "DIFFERS", "step 5: the number of values for loss is 2, not 1"),
    ],
)
def test_a_resume_must_continue_the_log(fault, result, detail, check):
    status, results, details = check(FOREIGN, "--fault", fault, only=["resume"])
    assert (status, results["resume"]) == (1, result)
    assert detail in details["resume"]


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
    only = ["micro-batch-size", "resume"]
    found = check("focal.py", *as_flags(tasks.workplace("classify", tmp_path)), "--gamma", 1.5, only=only)
    assert found[:2] == (0, dict.fromkeys(only, "agrees"))


@pytest.mark.parametrize(
    ("source", "words", "message"),
    [
        (None, ["missing.py"], "There is no file missing.py"),
        (None, ["--steps", 3, PLANTED], "--steps must be at least 7"),
        (None, ["--seed", 1, PLANTED], "unrecognized arguments: --seed"),
        (None, [PLANTED, "--fualt", "x"], "exited with status 1:\nError: Unknown argument"),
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
