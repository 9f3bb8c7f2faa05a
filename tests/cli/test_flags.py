import json
import os
import re
import subprocess
import sys
from dataclasses import asdict, dataclass

import pytest
import yaml

import toolkit as tk
from tests.support.processes import ROOT


def parse(line, cls=tk.RecipeSettings):
    return tk.parse_settings(cls, line.split())


@pytest.fixture
def config(tmp_path):
    def config(content, name="a.yaml"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return f"--config {tmp_path / name}"

    return config


def test_flags_take_dashes_or_underscores_and_values_are_left_alone():
    expected = tk.RecipeSettings(micro_batch_size=2, output_dir="my_run-1", gradient_checkpointing=True)
    assert parse("--micro-batch-size 2 --output-dir my_run-1 --gradient-checkpointing") == expected
    assert parse("--micro_batch-size=2 --output_dir=my_run-1 --gradient_checkpointing") == expected


def test_lists_and_pairs_take_several_values():
    settings = parse("--data a b --betas 0.8 0.9 --data c,d")
    assert (settings.data, settings.betas) == (["a", "b", "c,d"], (0.8, 0.9))


def test_flags_override_the_config_which_overrides_the_defaults(config):
    file = config("seed: 5\nbatch-size: 3\ncompile: true\ndata: [a, b]\neval_data: v\nlearning_rate: 3e-4\n")
    expected = tk.RecipeSettings(seed=0, batch_size=3, data=["c"], learning_rate=0.0003, compile=False)
    assert parse(f"--seed 0 {file} --no_compile --data c --eval-data") == expected


def test_a_length_given_one_way_replaces_one_inherited_the_other_way(config):
    @dataclass(kw_only=True)
    class Long(tk.Settings):
        steps: int | None = 1000

    lines = ["", "--epochs 2", config("epochs: 2"), config("epochs: 2") + " --steps 5"]
    lengths = [(settings.steps, settings.epochs) for settings in (parse(line, Long) for line in lines)]
    assert lengths == [(1000, None), (None, 2), (None, 2), (5, None)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("name", "dump"), [("a.json", json.dumps), ("a.yml", yaml.safe_dump)])
def test_saved_settings_read_back_equal(config, name, dump, encoding):
    settings = tk.RecipeSettings(data=["café.txt", "007"], steps=3, learning_rate=1e-5, higher_is_better=False)
    assert parse(config(dump(asdict(settings)).replace("\n", "\r\n").encode(encoding), name)) == settings


def test_a_yaml_config_may_be_empty_or_use_aliases(config):
    assert parse(config("")) == parse(config("# seed: 1\n")) == parse("")
    file = config("data: &files [a, 007]\neval_data: *files\nsteps: &n 5\nsave_every: *n\n")
    assert parse(file) == parse("--data a 007 --eval-data a 007 --steps 5 --save-every 5")


def test_yaml_values_mean_what_they_would_as_flags(config):
    file = config("revision: 1.10\nseed: 010\ndata: [007, 2024-01-01]\noutput_dir: 12:30\nsteps: ~\n")
    assert parse(file) == parse("--revision 1.10 --seed 010 --data 007 2024-01-01 --output-dir 12:30")
    assert parse(file).revision == "1.10"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--batchsize 2", "Unknown argument --batchsize. Did you mean --batch-size?"),
        ("--batch=2", "Unknown argument --batch"),
        ("corpus.txt", "Unknown argument corpus.txt"),
        ("--seed", "--seed: expected one argument"),
        ("--steps ten", "--steps must be a whole number, not 'ten'"),
        ("--steps 1 --epochs 1", "not both"),
        ("--config missing.yaml", "Could not read --config missing.yaml"),
    ],
)
def test_a_wrong_flag_is_refused_with_the_way_out(line, message):
    with pytest.raises(tk.ToolkitError, match=message):
        parse(line)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.yaml", "batchsize: 2", "unknown setting 'batchsize'. Did you mean batch_size?"),
        ("a.yaml", "batch_size: 2\nbatch-size: 3", "sets batch_size twice"),
        ("a.json", '{"seed": 1, "seed": 2}', "sets seed twice"),
        ("a.yaml", "seed: 1\n  steps: 2", "line 2"),
        ("a.yaml", "model: !!python/name:os.getcwd", "constructor"),
        ("a.yaml", "model: café".encode("cp1252"), "unacceptable character"),
        ("a.json", '{"seed": 1,\n}', "line"),
        ("a.yaml", "- seed", "must map names to values"),
        ("a.json", "[]", "must map names to values"),
    ],
)
def test_a_wrong_config_is_refused_with_its_name(config, name, content, message):
    with pytest.raises(tk.ToolkitError, match=f"{name}.*{message}"):
        parse(config(content, name))


def test_a_field_without_a_default_is_a_required_flag():
    @dataclass(kw_only=True)
    class Mine(tk.Settings):
        label_file: str

    assert parse("--label-file a", Mine).label_file == "a"
    with pytest.raises(tk.ToolkitError, match="--label-file is required"):
        parse("", Mine)


def test_a_users_class_gets_its_example_its_main_flags_and_its_defaults_first_in_help(capsys):
    @dataclass(kw_only=True)
    class Mine(tk.ImageSettings):
        table: str
        share: int = tk.setting(0, "In %.")
        gamma: float = 2.0
        compile: bool | None = False

        def defaults(self):
            return {"learning_rate": 0.5 if self.lora_rank else 0.25, "epochs": 7}

    with pytest.raises(SystemExit):
        tk.parse_settings(Mine, ["--help"], description="Holds out 5% of it.\n\n    mine.py --gamma 1")
    start, common, own, *_ = re.split(r"\n\n(?=\w.*:\n)", shown := capsys.readouterr().out)
    assert start == "Holds out 5% of it.\n\n    mine.py --gamma 1"
    first = re.findall(r"^  (--[\w-]+)", common, re.M)
    assert (first[:2], first[-1]) == (["--table", "--data"], "--gamma")
    assert "--share N In %. Default: 0." in " ".join(own.split())
    shown = " ".join(shown.split())
    assert "Default: 0.25, or 0.5 with --lora-rank." in shown
    assert "Use torch.compile. Default: off." in shown
    assert "--max-length" not in shown
    with pytest.raises(tk.ToolkitError, match="does not use --max-length"):
        parse("--table t --max-length 8", Mine)


def pretrain(*flags, recipe="pretrain"):
    command = [sys.executable, "-X", "importtime", ROOT / f"recipes/{recipe}.py", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines() if line.startswith("import time")}
    assert "argparse" in imported
    assert not imported & {"torch", "transformers", "accelerate", "datasets"}
    return (
        done.returncode,
        done.stdout,
        [line for line in done.stderr.splitlines() if not line.startswith("import time")],
    )


def test_help_is_answered_without_importing_torch():
    status, shown, errors = pretrain("--help")
    assert (status, errors) == (0, [])
    assert "--objective causal|mlm" in shown


def test_a_mistake_ends_with_one_line_and_status_one_without_importing_torch():
    assert pretrain("--batch-size", "0") == (1, "", ["Error: --batch-size must be at least 1, not 0."])


@pytest.mark.parametrize("recipe", ["speech", "vlm"])
def test_a_recipe_that_defines_its_own_classes_answers_before_importing_them(recipe):
    assert "--lora-rank" in pretrain("--help", recipe=recipe)[1]
    assert pretrain("--data", "a.csv", recipe=recipe) == (1, "", ["Error: There is no file or folder a.csv."])


COMMANDS = """
import sys
import toolkit as tk
from recipes import distill

for line in sys.argv[1:]:
    sys.argv = ["distill.py", *line.split()]
    try:
        tk.run_command(lambda settings: print("started"), distill.Settings)
    except SystemExit as error:
        print(error)
print("torch" in sys.modules)
"""


def test_a_wrong_path_is_refused_without_importing_torch_and_other_names_are_let_through(tmp_path):
    (tmp_path / "saved").mkdir()
    (tmp_path / "saved/.toolkit-run.json").write_text("{}")
    for name in ("a.csv", "book.xlsx"):
        (tmp_path / name).touch()
    expected = {
        "--data a.csv b.csv": "no file or folder b.csv",
        "--eval-data *.tsv": "no file or folder *.tsv",
        "--predict ./new": "no file or folder ./new",
        "--data lost.xlsx@March": "no file or folder lost.xlsx@March",
        "--config a.yaml": "Could not read --config a.yaml",
        "--model runs/a/model": "--model runs/a/model: there is no such",
        "--teacher ./large": "--teacher ./large: there is no such",
        "--chat-template a.jinja": "--chat-template a.jinja: there is no such",
        "--from-checkpoint saved": "saved is not a checkpoint",
        "--output-dir a.csv/run": "a.csv is not a writable folder",
        "--dta a.csv": "Did you mean --data?",
        "--data *.csv book.xlsx@March saved@train user/set:en@train#main --model user/model": "started",
        "--predict a.csv --data moved.csv --teacher ./moved": "started",
        "--output-dir saved --from-checkpoint ./pruned": "started",
        "--preview --output-dir a.csv/run": "started",
    }
    command = [sys.executable, "-c", COMMANDS, *expected]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True)
    *lines, has_torch = done.stdout.splitlines()
    assert [(part, line) for part, line in zip(expected.values(), lines, strict=True) if part not in line] == []
    assert has_torch == "False"


def test_the_advice_after_ctrl_c_does_not_lead_to_overwriting_the_work(monkeypatch, capsys):
    def main(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(sys, "argv", ["recipe.py", "--overwrite"])
    with pytest.raises(SystemExit):
        tk.run_command(main, tk.Settings)
    assert "The same command without --overwrite resumes" in capsys.readouterr().err
