import math
import sys

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils.data import DataLoader

import toolkit as tk
from tests.support import models, plain
from tests.support.text import BOS, EOS, PAD, byte_tokenizer, corpus_of, prose
from toolkit.models.loading import quiet_transformers


def load(model, tokenizer=None, *, masked=False, pretrained=False, **flags):
    settings = tk.RecipeSettings(model=model, **flags)
    return tk.load_model(settings, tokenizer or byte_tokenizer(), masked=masked, pretrained=pretrained)


def saved(folder, *things):
    for thing in things:
        thing.save_pretrained(folder)
    return folder


class Vocabulary:
    """All that a preset asks of a tokenizer."""

    bos_token_id = eos_token_id = pad_token_id = cls_token_id = sep_token_id = 0

    def __init__(self, size):
        self.get_vocab = lambda: {"last": size - 1}


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("name", "size"), [("tiny", 1.4e6), ("15m", 15e6), ("50m", 50e6), ("125m", 125e6), ("350m", 350e6), ("1b", 1e9)]
)
def test_a_preset_has_about_the_parameters_in_its_name(name, size, masked):
    with torch.device("meta"):
        model = load(name, Vocabulary(tk.PRESETS[name].vocab_size), masked=masked)
    assert sum(weight.numel() for weight in model.parameters()) == pytest.approx(size, rel=0.06)


def test_fresh_weights_depend_on_the_seed_alone_and_leave_the_callers_generator_be():
    before = torch.get_rng_state()
    first = plain.weights(load("tiny"))
    assert torch.equal(torch.get_rng_state(), before)
    torch.rand(1)
    plain.assert_identical(plain.weights(load("tiny")), first)
    assert not torch.equal(load("tiny", seed=1).lm_head.weight, first["lm_head.weight"])


@pytest.mark.parametrize("masked", [False, True])
def test_a_preset_takes_the_bpes_tokens_and_begins_near_a_uniform_guess(tmp_path, masked):
    corpus = corpus_of([prose(300)], tmp_path)
    tokenizer = tk.train_bpe(corpus, 300, masked=masked)
    model, tokens = load("tiny", tokenizer, masked=masked), tk.tokenize(corpus, tokenizer, masked=masked)
    objective = tk.MaskedLM(tokenizer) if masked else tk.CausalLM()
    rows = tk.MaskedRows(tokens, 64) if masked else tk.CausalRows(tokens, 64)
    objective.check(model, rows)
    loss = objective(model, objective.collate([objective.augment(row, seed) for seed, row in enumerate(rows)]))
    assert (loss.sums.sum() / loss.counts.sum()).item() == pytest.approx(math.log(300), rel=0.05)
    assert (model.config.vocab_size, model.config.eos_token_id) == (300, tokenizer.eos_token_id)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_low_precision_checkpoint_loads_as_fp32(tmp_path, dtype):
    original = models.llama(vocab_size=260).to(dtype)
    folder = saved(tmp_path, original)
    plain.assert_identical(plain.weights(load(folder, pretrained=True)), plain.weights(original.float()))
    assert {weight.dtype for weight in load(folder).parameters()} == {torch.float32}


def test_a_folder_or_config_file_gives_its_architecture_with_fresh_weights_for_the_tokenizer(tmp_path):
    original = models.llama()
    model = load(saved(tmp_path, original))
    assert type(model) is transformers.LlamaForCausalLM
    assert model.lm_head.weight.shape == (260, 16)
    assert (model.config.bos_token_id, model.generation_config.eos_token_id, model.config.pad_token_id) == (
        BOS,
        EOS,
        PAD,
    )
    assert not torch.equal(model.model.layers[0].mlp.up_proj.weight, original.model.layers[0].mlp.up_proj.weight)
    plain.assert_identical(plain.weights(load(tmp_path / "config.json")), plain.weights(model))


def test_a_pad_token_that_is_also_eos_keeps_an_embedding_that_learns():
    assert load("tiny", byte_tokenizer(pad_token="</s>")).get_input_embeddings().padding_idx is None


@pytest.mark.parametrize("kind", ["modernbert-decoder", "opt", "phi3", "gemma2", "xglm", "bart"])
def test_an_architecture_that_expects_a_pad_token_runs_with_a_tokenizer_that_has_none(tmp_path, kind):
    shape = models.SHAPE | {"num_key_value_heads": 2, "decoder_layers": 1, "decoder_attention_heads": 2}
    usual = transformers.AutoConfig.for_model(kind).to_dict() | transformers.CONFIG_MAPPING[kind].attribute_map
    config = transformers.AutoConfig.for_model(kind, **{name: value for name, value in shape.items() if name in usual})
    model = load(saved(tmp_path, config), byte_tokenizer(pad_token=None))
    assert model(torch.tensor([[BOS, 5, EOS]])).logits.isfinite().all()
    assert model.get_input_embeddings().padding_idx in (None, 260)


def test_a_larger_tokenizer_extends_pretrained_embeddings_and_the_user_is_told(tmp_path, capsys):
    original = models.gpt2()
    model = load(saved(tmp_path, original), pretrained=True)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert model.lm_head.weight.shape == (260, 16)
    plain.assert_identical(model.lm_head.weight[:64], original.lm_head.weight)
    assert "196 more tokens" in capsys.readouterr().err


@pytest.mark.parametrize("pretrained", [False, True])
def test_dropout_and_attention_are_overridden(tmp_path, pretrained):
    folder = saved(tmp_path, models.gpt2(dropout=0.1, vocab_size=260))
    for given, expected in [(None, 0.1), (0.0, 0.0), (0.3, 0.3)]:
        model = load(folder, pretrained=pretrained, dropout=given, attention="eager")
        assert {module.p for module in model.modules() if isinstance(module, torch.nn.Dropout)} == {expected}
        assert model.config._attn_implementation == "eager"


def test_rows_longer_than_the_positions_grow_a_fresh_model_and_are_refused_for_a_trained_one(tmp_path):
    folder = saved(tmp_path, models.gpt2(vocab_size=260))
    assert load(folder, max_length=100).transformer.wpe.num_embeddings == 100
    assert tk.default_max_length(load(folder, pretrained=True, max_length=64), byte_tokenizer()) == 64
    with pytest.raises(tk.ToolkitError, match="--max-length 65 is more than the model's 64 positions"):
        load(folder, pretrained=True, max_length=65)


@pytest.mark.parametrize("max_length", [None, 400])
def test_the_longest_row_fits_a_model_that_numbers_positions_from_its_pad_id(tmp_path, max_length):
    config = transformers.RobertaConfig(**models.SHAPE, max_position_embeddings=300)
    model = load(saved(tmp_path, config), masked=True, max_length=max_length)
    length = tk.default_max_length(model, byte_tokenizer())
    assert length == (max_length or 300 - PAD - 1)
    model(torch.full((1, length), 5))
    with pytest.raises((IndexError, RuntimeError)):
        model(torch.full((1, length + 1), 5))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("tiny", {"pretrained": True}, "a preset, with no weights"),
        ("tiny", {"attention": "psychic"}, "psychic"),
        ("tinny", {}, "no such folder, preset or model"),
        ("./nowhere/at/all", {}, "no such file or folder"),
        ("empty", {}, "Could not load --model empty"),
        ("llama", {"pretrained": True}, "no file named model.safetensors"),
        ("llama", {"masked": True}, "no masked head"),
        ("distilbert", {}, "no causal head"),
        ("mamba", {"dropout": 0.1}, "no dropout to set"),
        ("cut", {"pretrained": True}, "Could not load --model cut"),
        ("run", {}, "run folder.*run/model"),
    ],
)
def test_a_model_that_cannot_be_made_is_refused_with_the_cause(tmp_path, monkeypatch, model, options, message):
    monkeypatch.chdir(tmp_path)
    for name in ("llama", "cut", "run/model"):
        saved(name, models.llama().config)
    saved("distilbert", transformers.DistilBertConfig())
    saved("mamba", transformers.MambaConfig())
    (tmp_path / "empty").mkdir()
    (tmp_path / "cut/model.safetensors").write_bytes(b"short")
    (tmp_path / "run/metrics.jsonl").touch()
    with pytest.raises(tk.ToolkitError, match=message):
        load(model, **options)


def test_the_tokenizer_is_the_flags_else_the_checkpoints_else_the_models(tmp_path):
    flags = {
        "model": saved(tmp_path / "model", models.llama().config, byte_tokenizer(261)),
        "output_dir": tmp_path / "b",
    }
    assert len(tk.load_tokenizer(tk.RecipeSettings(**flags))) == 261
    flags["from_checkpoint"] = saved(tmp_path / "step-1/tokenizer", byte_tokenizer(262)).parent
    assert len(tk.load_tokenizer(tk.RecipeSettings(**flags))) == 262
    flags["tokenizer"] = saved(tmp_path / "own", byte_tokenizer(263))
    assert len(tk.load_tokenizer(tk.RecipeSettings(**flags))) == 263


def test_a_preset_or_bare_config_has_no_tokenizer_and_none_is_made_up(tmp_path):
    folder = saved(tmp_path, models.gpt2().config)
    for model in ("tiny", folder, folder / "config.json"):
        assert tk.load_tokenizer(tk.RecipeSettings(model=model)) is None
    with pytest.raises(tk.ToolkitError, match="holds no tokenizer"):
        tk.load_tokenizer(tk.RecipeSettings(tokenizer=folder))


@pytest.mark.parametrize(("kind", "replaced"), [("qwen2", True), ("llama", False)])
def test_training_splits_text_as_the_export_will(tmp_path, kind, replaced):
    text, own = "e\u0301 777 " + prose(50), tk.train_bpe(corpus_of([prose(300)], tmp_path), 300)
    config = transformers.AutoConfig.for_model(kind, **models.SHAPE, num_key_value_heads=2)
    folder = saved(tmp_path / "config", config)
    tokenizer = tk.tokenizer_for_model(own, tk.RecipeSettings(model=folder))
    assert (tokenizer is not own) == replaced
    export = saved(tmp_path / "export", load(folder, tokenizer), tokenizer)
    assert transformers.AutoTokenizer.from_pretrained(export).encode(text) == tokenizer.encode(text)
    assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True).endswith(text[2:])
    if replaced:
        with pytest.raises(tk.ToolkitError, match="--tokenizer"):
            load(folder, own)


def test_no_progress_bar_reaches_a_log_and_the_users_own_calls_keep_theirs(tmp_path, capsys):
    model = models.llama(vocab_size=260)
    with quiet_transformers():
        model.save_pretrained(tmp_path)
    load(tmp_path, pretrained=True)
    assert capsys.readouterr().err == ""
    model.save_pretrained(tmp_path)
    assert "Writing model shards" in capsys.readouterr().err


@pytest.mark.parametrize("rank", ["0", "1"])
def test_only_the_main_process_draws_bars_on_a_terminal(tmp_path, capsys, monkeypatch, rank):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("RANK", rank)
    with quiet_transformers():
        models.llama().save_pretrained(tmp_path)
    assert ("Writing model shards" in capsys.readouterr().err) == (rank == "0")


SENTENCES = ["The capital of France is Paris, which lies on the Seine.", "Water boils at one hundred degrees."]


@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2"])
def test_a_hub_decoder_scores_packed_text_as_it_scores_each_text_alone(tmp_path, name):
    tokenizer, objective = tk.load_tokenizer(tk.RecipeSettings(model=name)), tk.CausalLM()
    model = load(name, tokenizer, pretrained=True)
    rows = tk.CausalRows(tk.tokenize(corpus_of(SENTENCES, tmp_path), tokenizer), 64)
    objective.check(model, rows)
    loader = DataLoader(rows, collate_fn=objective.collate)
    scores = tk.evaluate(tk.create_accelerator("fp32"), model, loader, objective)

    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    edge = [tokenizer.eos_token_id]
    nats = sum(plain.summed_loss(reference, {"input_ids": edge + tokenizer.encode(s) + edge})[0] for s in SENTENCES)
    assert len(rows) == 1
    assert scores.terms["bits_per_byte"] == pytest.approx(nats.item() / math.log(2) / len("".join(SENTENCES)), rel=1e-5)


@pytest.mark.hub
def test_a_hub_encoder_gets_its_own_ids_and_scores_as_in_plain_transformers(tmp_path):
    name = "distilbert/distilbert-base-uncased"
    tokenizer = tk.load_tokenizer(tk.RecipeSettings(model=name))
    model, objective = load(name, tokenizer, masked=True, pretrained=True), tk.MaskedLM(tokenizer, 0.3)
    assert tk.default_max_length(model, tokenizer) == 512
    rows = tk.MaskedRows(tk.tokenize(corpus_of(SENTENCES, tmp_path), tokenizer, masked=True), 512)
    assert [row["input_ids"].tolist() for row in rows] == tokenizer(SENTENCES)["input_ids"]

    noised = [objective.augment(row, seed) for seed, row in enumerate(rows)]
    reference = transformers.AutoModelForMaskedLM.from_pretrained(name)
    alone = [F.cross_entropy(reference(r["input_ids"][None]).logits[0], r["labels"], reduction="sum") for r in noised]
    torch.testing.assert_close(
        objective(model, objective.collate(noised)).sums, torch.stack(alone), rtol=1e-5, atol=1e-5
    )
