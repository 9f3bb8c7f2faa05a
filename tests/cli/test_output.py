"""What an ordinary run prints."""

import json
import re
import runpy
import shlex
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.support import tasks
from tests.support.processes import ROOT
from tests.support.text import prose


def run(words, monkeypatch, capsys):
    """Run the words that follow `python`, and return what they print."""
    capsys.readouterr()
    if words[0] == "-c":
        exec(words[1], {})
    else:
        monkeypatch.setattr(sys, "argv", list(map(str, words)))
        runpy.run_path(str(words[0]), run_name="__main__")
    return capsys.readouterr()


def test_a_run_prints_a_short_summary_its_scores_once_and_a_command_that_predicts(tmp_path, monkeypatch, capsys):
    rows = [row | {"label": f"a_label_with_number_{n % 20}"} for n, row in enumerate(tasks.records("classify", 60))]
    data = tasks.write_jsonl(tmp_path / "rows.jsonl", rows)
    tasks.save_model("classify", tmp_path / "base")
    monkeypatch.chdir(tmp_path)
    flags = ["--model", "base", "--data", data.name, "--epochs", 1, "--output-dir", "my run"]
    out, err = run([ROOT / "recipes/classify.py", *flags], monkeypatch, capsys)
    *lines, command = out.splitlines()
    assert (err, out.count("eval_accuracy")) == ("", 1)
    assert max(map(len, lines)) <= 120

    run(shlex.split(command.replace("FILE", data.name))[1:], monkeypatch, capsys)
    predictions = tasks.read_jsonl(tmp_path / "my run/predict/predictions.jsonl")
    assert [line["text"] for line in predictions] == [row["text"] for row in rows]


@pytest.mark.parametrize(("objective", "result"), [("causal", "'generated_text': .The"), ("mlm", "'token_str'")])
def test_pretraining_prints_a_command_that_runs_its_model(objective, result, tmp_path, monkeypatch, capsys):
    (tmp_path / "text.txt").write_text(prose(400), encoding="utf-8")
    config = {"data": str(tmp_path / "text.txt"), "max_length": 16, "vocab_size": 280, "steps": 1, "precision": "fp32"}
    (tmp_path / "a.json").write_text(json.dumps(config | {"objective": objective, "optimizer": "adamw"}))
    out, _ = run([ROOT / "recipes/pretrain.py", "--config", tmp_path / "a.json"], monkeypatch, capsys)
    out, _ = run(shlex.split(out.splitlines()[-1])[1:], monkeypatch, capsys)
    assert re.search(result, out)


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("kernels"), reason="needs the kernels package")
def test_bitsandbytes_is_imported_without_asking_the_hub_for_a_kernel():
    """Only CPUs with AVX-512 bf16 ask for it."""
    code = (
        "import kernels; kernels.get_kernel = lambda *_, **__: print('asked')\n"
        "from toolkit.models.placement import import_bitsandbytes; import_bitsandbytes()\n"
        "import bitsandbytes, kernels as again; print(again is kernels)"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("True\n", "")
