"""Ordinary work is not refused, and unsafe input is."""

import json

import pytest
import torch

import toolkit as tk
from recipes import pretrain
from tests.support import tasks


def test_a_models_folder_wins_over_the_preset_of_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tiny").mkdir()
    assert pretrain.Settings(model="tiny").steps == tk.PRESETS["tiny"].steps
    tasks.save_model("finetune", tmp_path / "tiny")
    settings = pretrain.Settings(model="tiny", pretrained=True)
    assert settings.steps is None
    assert type(tk.load_model(settings, tk.load_tokenizer(settings), pretrained=True)).__name__ == "LlamaForCausalLM"
    assert tk.Pretrained(tk.ReplySettings(model="tiny"), "causal").config.model_type == "llama"


BOMB = "prompt: &a0 [x, x]\n" + "".join(f"k{n + 1}: &a{n + 1} {{<<: [*m, *m], v: [*a{n}, *a{n}]}}\n" for n in range(60))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", '{"data": ' + "[" * 100_000 + "]" * 100_000 + "}", "recursion"),
        ("a.yaml", "data: " + "[" * 1000 + "]" * 1000, "recursion"),
        ("a.yaml", "data: &a [*a]", "has aliases"),
        ("a.yaml", "seed: &m {}\n" + BOMB, "has aliases"),
    ],
    ids=["json", "yaml", "circle", "aliases"],
)
def test_a_config_without_end_is_refused(name, text, message, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(tk.ToolkitError, match=message):
        tk.parse_settings(pretrain.Settings, ["--config", str(tmp_path / name)])


@pytest.mark.parametrize("flag", ["from_checkpoint", "tokenizer"])
def test_no_code_that_a_checkpoints_tokenizer_names_is_run_or_offered(flag, tmp_path, monkeypatch):
    values = tasks.workplace("finetune", tmp_path) | {"steps": 1, "samples": 0}
    tasks.run("finetune", values)
    folder = tmp_path / "run/checkpoints/step-1/tokenizer"
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config |= {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    monkeypatch.setattr("builtins.input", lambda _: "y")
    source = {flag: folder.parent if flag == "from_checkpoint" else folder}
    with pytest.raises(tk.ToolkitError, match="Could not load"):
        tasks.run("finetune", values, output_dir=tmp_path / "branch", steps=2, **source)
    assert not (tmp_path / "ran").exists()


def test_an_accelerator_that_has_not_joined_the_launchers_processes_is_refused(monkeypatch, tmp_path):
    accelerator = tk.create_accelerator("fp32")
    model = accelerator.prepare(torch.nn.Linear(1, 1))
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "0")
    with pytest.raises(tk.ToolkitError, match="each would train alone"):
        tk.resume(accelerator, tmp_path)
    with pytest.raises(tk.ToolkitError, match="each would train alone"):
        tk.backward(accelerator, model, [torch.ones(1, 1)], lambda model, batch: model(batch)[:, 0])
