import dataclasses
import gzip
import json
import math
import random
import runpy
import shutil
import tarfile

import pytest
import torch
import transformers

import toolkit as tk
from recipes import pretrain
from tests.support import models, plain
from tests.support.processes import ROOT, accelerate_launch, launch
from tests.support.text import prose

WORDS = ["the", "union", "is", "strong", "naïve", "people", "of", "congress", "1776", "and", "peace", "日本"]


@pytest.fixture
def corpus(tmp_path):
    draw, folder = random.Random(0), tmp_path / "corpus"
    folder.mkdir()
    for number in range(60):
        text = " ".join(draw.choices(WORDS, k=draw.randint(3, 60)))
        (folder / f"{number}.txt").write_text(text + "\n", encoding="utf-8")
    return folder


def flags(corpus, folder, *more):
    small = "--steps 6 --batch-size 5 --micro-batch-size 2 --max-length 32 --vocab-size 280 --log-every 1"
    return [*f"{small} --precision fp32".split(), "--data", str(corpus), "--output-dir", str(folder), *map(str, more)]


def main(*arguments):
    return pretrain.main(tk.parse_settings(pretrain.Settings, flags(*arguments)))


@pytest.mark.slow
def test_a_copy_launched_on_two_processes_equals_one_and_its_export_loads_in_a_pipeline(corpus, tmp_path):
    copy = shutil.copy(ROOT / "recipes/pretrain.py", tmp_path / "mine.py")
    finished = accelerate_launch(copy, *flags(corpus, tmp_path / "two"), processes=2, cwd=tmp_path)
    assert finished.returncode == 0, finished.stderr
    assert [finished.stdout.count(text) for text in ("2 processes", "Training a tokenizer", "Sample:")] == [1, 1, 1]
    assert finished.stdout.partition("Sample:")[2].strip()
    assert "Warning" not in finished.stderr

    main(corpus, tmp_path / "one", "--cache-dir", tmp_path / "another cache")
    for name in ("loss", "eval_loss"):
        assert plain.logged(tmp_path / "two", name) == pytest.approx(plain.logged(tmp_path / "one", name), abs=1e-5)
    generate = transformers.pipeline("text-generation", str(tmp_path / "two/model"), device="cpu")
    (output,) = generate("the union", min_new_tokens=5, max_new_tokens=5)
    assert output["generated_text"].startswith("the union")
    assert output["generated_text"] != "the union"


@pytest.mark.slow
def test_a_mistake_ends_the_launch_with_a_message_and_no_traceback_of_ours(corpus, tmp_path):
    finished = accelerate_launch("recipes/pretrain.py", *flags(tmp_path / "missing.txt", tmp_path / "run"), processes=2)
    assert finished.returncode != 0
    assert finished.stderr.count("Error: There is no file or folder") == 1
    assert "ToolkitError" not in finished.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["causal", "mlm"])
def test_weighted_streams_go_from_one_process_to_three_to_two_sharded(corpus, tmp_path, objective):
    shards = tmp_path / "web.jsonl.gz"
    shards.write_bytes(gzip.compress("".join(json.dumps({"text": prose(20, n)}) + "\n" for n in range(40)).encode()))
    options = ["--objective", objective, "--data", shards, "--weights", 2, 1, "--streaming", "--shuffle-buffer", 300]
    expected = main(corpus, tmp_path / "unbroken", *options)
    main(corpus, tmp_path / "moved", *options, "--stop-after", 2)
    launch(3, main, corpus, tmp_path / "moved", *options, "--stop-after", 4)
    results, _ = launch(2, main, corpus, tmp_path / "moved", *options, "--shard")
    assert results == pytest.approx(expected, rel=1e-5)
    for name in ("loss", "loss_corpus", "loss_web", "eval_web_loss"):
        losses = plain.logged(tmp_path / "moved", name)
        assert losses == pytest.approx(plain.logged(tmp_path / "unbroken", name), abs=1e-5)
        assert 6 in losses
    assert transformers.AutoModel.from_pretrained(tmp_path / "moved/model").config.vocab_size == 280


@pytest.mark.slow
def test_any_layout_and_a_resume_from_the_runs_own_config_give_the_same_run(corpus, tmp_path):
    """L1. The tests of `toolkit check` compare the causal objective's layouts."""
    options = ["--objective", "mlm", "--dropout", 0]
    expected = main(corpus, tmp_path / "unbroken", *options)
    assert main(corpus, tmp_path / "resumed", *options, "--stop-after", 2) == {}
    assert not (tmp_path / "resumed/model").exists()
    moved = corpus.rename(tmp_path / "moved")
    again = ["--config", str(tmp_path / "resumed/config.json"), "--data", str(moved)]
    assert pretrain.main(tk.parse_settings(pretrain.Settings, again)) == expected
    plain.assert_same_run(tmp_path / "resumed", tmp_path / "unbroken")

    launch(3, main, moved, tmp_path / "three", *options, "--micro-batch-size", 1)
    assert plain.logged(tmp_path / "three") == pytest.approx(plain.logged(tmp_path / "unbroken"), abs=1e-5)


def test_an_encoders_export_fills_masks(corpus, tmp_path):
    assert 0 <= main(corpus, tmp_path / "run", "--objective", "mlm", "--steps", 1)["eval_accuracy"] <= 1
    fill = transformers.pipeline("fill-mask", str(tmp_path / "run/model"), device="cpu")
    assert fill("the[MASK] is")[0]["sequence"].startswith("the")


def test_scores_equal_a_plain_computation_on_the_export_and_eval_only_repeats_them(corpus, tmp_path):
    texts = ["the union is strong", "naïve 日本 people", "peace and 1776"]  # one short row
    (tmp_path / "valid.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    options = ["--eval-data", tmp_path / "valid.jsonl", "--max-length", 64, "--steps", 2]
    results = main(corpus, tmp_path / "run", *options)

    export = tmp_path / "run/model"
    tokenizer = transformers.AutoTokenizer.from_pretrained(export)
    examples = [{"input_ids": [*tokenizer.encode(text), tokenizer.eos_token_id]} for text in texts]
    loss = plain.mean_loss(transformers.AutoModelForCausalLM.from_pretrained(export), examples).item()
    count = sum(len(example["input_ids"]) - 1 for example in examples)
    bits = loss * count / math.log(2) / len("".join(texts).encode())
    expected = {"eval_loss": loss, "eval_perplexity": math.exp(loss), "eval_bits_per_byte": bits, "eval_count": count}
    assert {name: results[name] for name in expected} == pytest.approx(expected, rel=1e-6)

    main(corpus, tmp_path / "scored", *options, "--eval-only", "--model", export)
    scored = json.loads((tmp_path / "scored/results.json").read_text())
    assert {name: scored[name] for name in expected} == pytest.approx(expected, rel=1e-6)
    assert not (tmp_path / "scored/checkpoints").exists()


@pytest.mark.slow
def test_pretrained_continues_from_the_weights_and_without_it_they_are_fresh(corpus, tmp_path):
    main(corpus, tmp_path / "first", "--steps", 20, "--init", "stock")
    for name, options in (("continued", ["--pretrained"]), ("fresh", ["--no-pretrained"])):
        main(corpus, tmp_path / name, "--model", tmp_path / "first/model", "--steps", 1, *options)
    assert plain.logged(tmp_path / "fresh")[1] == plain.logged(tmp_path / "first")[1]
    assert plain.logged(tmp_path / "continued")[1] < plain.logged(tmp_path / "first")[1] - 2


@pytest.mark.parametrize(
    ("config", "packing"),
    [(models.gpt2().config, "apart"), (transformers.BloomConfig(hidden_size=16, n_layer=1, n_head=2), "none")],
)
def test_any_causal_architecture_trains_from_its_config(corpus, tmp_path, config, packing, capsys):
    config.save_pretrained(tmp_path / "architecture")
    main(corpus, tmp_path / "run", "--model", tmp_path / "architecture", "--steps", 1)
    assert json.loads((tmp_path / "run/config.json").read_text())["packing"] == packing
    assert ("cannot keep packed documents apart" in "".join(capsys.readouterr())) == (packing == "none")
    assert transformers.AutoConfig.from_pretrained(tmp_path / "run/model").model_type == config.model_type


def test_prepare_only_fills_the_cache_and_trains_nothing(corpus, tmp_path, capsys):
    main(corpus, tmp_path / "run", "--prepare-only")
    assert "Tokenising" in capsys.readouterr().out
    assert not (tmp_path / "run").exists()
    main(corpus, tmp_path / "run", "--stop-after", 1)
    assert "Tokenising" not in capsys.readouterr().out


@pytest.mark.slow
def test_with_no_data_it_trains_on_the_standard_library_offline(tmp_path, capsys):
    pretrain.main(pretrain.Settings(output_dir=tmp_path, stop_after=1))
    assert "standard library" in capsys.readouterr().out
    assert plain.logged(tmp_path)[1] == pytest.approx(math.log(4096), abs=0.2)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("model", "objective"),
    [
        ("HuggingFaceTB/SmolLM2-135M", "causal"),
        ("distilbert/distilgpt2", "causal"),
        ("distilbert/distilbert-base-uncased", "mlm"),
    ],
)
def test_continued_pretraining_improves_a_hub_model(corpus, tmp_path, model, objective):
    common = {"model": model, "objective": objective, "data": [corpus], "max_length": 32, "batch_size": 4}
    before = pretrain.main(pretrain.Settings(output_dir=tmp_path / "before", eval_only=True, **common))
    after = pretrain.main(pretrain.Settings(output_dir=tmp_path / "after", pretrained=True, steps=4, **common))
    assert after["eval_loss"] < before["eval_loss"]
    assert transformers.AutoModel.from_pretrained(tmp_path / "after/model").dtype == torch.float32


@pytest.mark.real_data
def test_speeches_train_to_the_same_score_on_one_process_and_two(real_data, tmp_path):
    scores = []
    for processes in (1, 2):
        folder = tmp_path / str(processes)
        arguments = ["--data", real_data / "sotu", "--output-dir", folder, "--micro-batch-size", 4, "--log-every", 1]
        finished = accelerate_launch("recipes/pretrain.py", *arguments, "--precision", "fp32", processes=processes)
        assert finished.returncode == 0, finished.stderr
        scores.append(json.loads((folder / "results.json").read_text())["eval_bits_per_byte"])
        assert transformers.pipeline("text-generation", str(folder / "model"))("The state of the Union")
    one, two = (list(plain.logged(tmp_path / name).values())[:20] for name in "12")
    assert two == pytest.approx(one, abs=1e-5)
    assert max(scores) < 1.6


def test_a_preset_starts_with_an_induction_circuit_and_its_embeddings_learn_faster(corpus, tmp_path):
    main(corpus, tmp_path / "run", "--keep-every", 1, "--warmup", 0, "--learning-rate", 0.01)
    assert plain.logged(tmp_path / "run", "learning_rate") == pytest.approx(
        {1: 0.01, 2: 0.01, 3: 0.01, 4: 0.0075, 5: 0.005, 6: 0.0025}
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run/model", attn_implementation="eager")
    attention = model(torch.arange(10, 30)[None], output_attentions=True).attentions[0][0, 0]
    assert attention.argmax(1)[1:].tolist() == list(range(19))
    assert type(model) is transformers.Qwen3ForCausalLM
    assert not torch.equal(model.lm_head.weight, model.model.embed_tokens.weight)
    manifest = json.loads((tmp_path / "run/checkpoints/step-6/manifest.json").read_text())
    assert "[0.01, 0.01, 0.01, 0.2]" in json.dumps(manifest)


@pytest.mark.slow
def test_a_run_that_began_with_stock_weights_goes_on_so_by_the_same_command_or_its_config(corpus, tmp_path):
    """The release's own recipe begins it, and it is stripped of the settings that have been added since."""
    expected = main(corpus, tmp_path / "unbroken", "--init", "stock")
    with tarfile.open(ROOT / "tests/release/bfa5a4a/files.tar.xz") as archive:
        archive.extractall(tmp_path / "release", filter="data")
    released = runpy.run_path(str(tmp_path / "release/recipes/pretrain.py"))
    released["main"](tk.parse_settings(released["Settings"], flags(corpus, tmp_path / "run", "--stop-after", 3)))
    config = json.loads((tmp_path / "run/config.json").read_text())
    added = ("decay_share", "embedding_lr_ratio", "muon_momentum")
    older = {name: value for name, value in config.items() if name not in added}
    (tmp_path / "older.json").write_text(json.dumps(older))
    assert main(corpus, tmp_path / "branch", "--from-checkpoint", tmp_path / "run/checkpoints/step-3") == expected
    assert main(corpus, tmp_path / "run") == expected
    assert main(corpus, tmp_path / "again", "--config", tmp_path / "older.json") == expected


def test_an_architecture_with_a_presets_blocks_can_start_at_zero(corpus, tmp_path):
    models.llama(tie_word_embeddings=True).config.save_pretrained(tmp_path / "llama")
    main(corpus, tmp_path / "run", "--model", tmp_path / "llama", "--init", "zero")
    assert plain.logged(tmp_path / "run")[1] == pytest.approx(math.log(280))
    rate = 0.012 * math.sqrt(128 / 16) * math.sqrt(5 * 32 / 2048)
    assert max(plain.logged(tmp_path / "run", "learning_rate").values()) == pytest.approx(rate, abs=5e-5)
    assert not transformers.AutoConfig.from_pretrained(tmp_path / "run/model").tie_word_embeddings


@pytest.mark.parametrize(
    "changes", [{"objective": "mlm"}, {"optimizer": "adamw"}, {"pretrained": True}, {"model": None}]
)
def test_settings_that_are_derived_from_a_presets_drop_its_start_where_that_cannot_hold(tmp_path, changes):
    models.gpt2().config.save_pretrained(tmp_path)
    changes = {name: str(tmp_path) if value is None else value for name, value in changes.items()}
    base = pretrain.Settings(output_dir=str(tmp_path / "run"), warmup=7)
    found = dataclasses.replace(base, **changes)
    assert (base.init, found.init, found.warmup, found.betas) == ("zero", "stock", 7, (0.9, 0.95))
    assert (found.embedding_lr_ratio, found.learning_rate) == (1, 1e-3 if "model" in changes else 5e-3)


def test_the_start_is_chosen_from_flags_as_they_are_read():
    assert tk.parse_settings(pretrain.Settings, ["--init", "Zero", "--optimizer", "Muon"]).learning_rate == 0.012
    with pytest.raises(tk.ToolkitError, match="at least 1"):
        tk.parse_settings(pretrain.Settings, ["--batch-size", "-1"])
