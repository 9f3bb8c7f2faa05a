import os
import random
import subprocess
import sys
from dataclasses import replace

import pytest
import transformers

import toolkit as tk
from tests.support.processes import ROOT
from tests.support.text import corpus_of, prose
from toolkit.data import tokens

TEXTS = [prose(60, seed) for seed in range(30)]
AWKWARD = [
    " leading,  double and trailing spaces \n\n\t\r\n",
    "I do n't know , it 's 1234567 .",
    "e\u0301 \ufb01 \u212b 日本語 العربية 👩‍👩‍👧 \0\x1b\ufeff\ufffd",
    "<|endoftext|> [CLS] [MASK]",
    "a" * 500,
]


def any_text(draw):
    planes = [(0, 0x7F), (0x80, 0x7FF), (0x800, 0xD7FF), (0xE000, 0x10FFFF), (32, 32)]
    return "".join(chr(draw.randint(*draw.choice(planes))) for _ in range(draw.randint(1, 40)))


@pytest.mark.parametrize("masked", [False, True])
def test_any_text_round_trips(tmp_path, masked):
    tokenizer, draw = tk.train_bpe(corpus_of(TEXTS, tmp_path), 400, masked=masked), random.Random(0)
    for text in AWKWARD + [any_text(draw) for _ in range(200)]:
        assert tokenizer.decode(tokenizer.encode(text, split_special_tokens=True), skip_special_tokens=True) == text


def test_it_has_the_size_asked_for_and_shortens_its_text(tmp_path):
    tokenizer = tk.train_bpe(corpus_of(TEXTS, tmp_path), 400)
    assert len(tokenizer) == 400
    assert len(tokenizer.encode(TEXTS[0])) < len(TEXTS[0]) / 2


@pytest.mark.parametrize("masked", [False, True])
def test_inference_begins_a_text_as_training_did(tmp_path, masked):
    corpus = corpus_of(TEXTS[:1], tmp_path)
    tokenizer = tk.train_bpe(corpus, 300, masked=masked)
    trained = tk.tokenize(corpus, tokenizer, masked=masked).ids.tolist()
    assert tokenizer.encode(TEXTS[0]) == (trained if masked else trained[:-1])


@pytest.mark.slow
def test_separate_trainings_give_the_same_tokenizer_on_any_number_of_threads(tmp_path):
    """Machines that share no cache each train their own."""
    code = "import sys, pathlib, toolkit; from tests.support.text import *; "
    code += "toolkit.train_bpe(corpus_of([prose(60, s) for s in range(30)], pathlib.Path(sys.argv[1])), 900)"
    threads = {"TOKENIZERS_PARALLELISM": "true", "RAYON_NUM_THREADS": "4"}
    subprocess.run([sys.executable, "-c", code, tmp_path / "there"], cwd=ROOT, env=os.environ | threads, check=True)
    tk.train_bpe(corpus_of(TEXTS, tmp_path / "here"), 900)
    first, second = (path.read_bytes() for path in tmp_path.glob("*/*/tokenizer.json"))
    assert first == second


@pytest.mark.parametrize("kind", ["qwen3", "modernbert", "llama", "gpt2", "gemma2", "bert", "roberta"])
def test_it_reloads_unchanged_from_beside_a_models_config(tmp_path, kind):
    tokenizer = tk.train_bpe(corpus_of(TEXTS, tmp_path), 400, masked="bert" in kind)
    transformers.AutoConfig.for_model(kind).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    reloaded = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    assert reloaded.get_vocab() == tokenizer.get_vocab()
    assert reloaded.special_tokens_map == tokenizer.special_tokens_map
    for text in TEXTS[:2] + AWKWARD:
        assert reloaded.encode(text) == tokenizer.encode(text)
        assert reloaded.decode(tokenizer.encode(text)) == tokenizer.decode(tokenizer.encode(text))


def test_it_is_trained_once_for_a_corpus_and_size(tmp_path):
    corpus = corpus_of(TEXTS, tmp_path)
    first = tk.train_bpe(corpus, 300)
    assert tk.train_bpe(replace(corpus, read=None), 300).get_vocab() == first.get_vocab()
    assert len(tk.train_bpe(corpus, 310)) == 310


def test_the_held_out_part_teaches_it_nothing(tmp_path):
    (tmp_path / "a.txt").write_text("seen " * 190 + "xxxx " * 10)
    train, _ = tk.load_corpora(tk.RecipeSettings(data=tmp_path / "a.txt"))
    vocabulary = tk.train_bpe(train, 300).get_vocab()
    assert "seen" in vocabulary
    assert "xx" not in vocabulary


def test_a_large_corpus_is_sampled(tmp_path, monkeypatch):
    assert len(tk.train_bpe(corpus_of(["ab"], tmp_path), 300)) == 258
    monkeypatch.setattr(tokens, "MOST_CHARACTERS", sum(map(len, TEXTS)) / 2)
    sampled = tk.train_bpe(corpus_of(TEXTS, tmp_path), 600)
    monkeypatch.undo()
    assert sampled.get_vocab() != tk.train_bpe(corpus_of(TEXTS, tmp_path / "whole"), 600).get_vocab()


def test_ready_ids_and_too_small_a_vocabulary_are_refused(tmp_path):
    with pytest.raises(tk.ToolkitError, match=r"document 2 holds token ids.*--tokenizer"):
        tk.train_bpe(corpus_of(["text", [1, 2]], tmp_path), 300)
    with pytest.raises(tk.ToolkitError, match="at least 257"):
        tk.train_bpe(corpus_of(TEXTS, tmp_path), 256)
