import json
from dataclasses import replace
from itertools import pairwise

import pytest
from tokenizers import normalizers, processors

import toolkit as tk
from tests.support.text import BOS, EOS, byte_tokenizer, corpus_of
from toolkit.data import tokens as tokens_module


def stored(tokens):
    return [tokens.ids[start:end].tolist() for start, end in pairwise(tokens.offsets)]


def test_each_text_is_stored_between_bos_and_eos_with_its_size(tmp_path, monkeypatch):
    monkeypatch.setattr(tokens_module, "CHARACTERS_PER_CALL", 4)
    texts = ["one", "é語", "x", "a longer one", "z"]
    tokens = tk.tokenize(corpus_of(texts, tmp_path), byte_tokenizer())
    assert stored(tokens) == [[BOS, *text.encode(), EOS] for text in texts]
    assert tokens.sizes.tolist() == [3, 5, 1, 12, 1]


def test_a_tokenizer_that_adds_bos_pads_and_truncates_does_none_of_that_here(tmp_path):
    tokenizer = byte_tokenizer(model_max_length=2)
    backend = tokenizer.backend_tokenizer
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    backend.enable_truncation(2)
    backend.enable_padding(length=9)
    assert stored(tk.tokenize(corpus_of(["abcd"], tmp_path), tokenizer)) == [[BOS, *b"abcd", EOS]]


def test_eos_stands_in_for_a_missing_bos(tmp_path):
    assert stored(tk.tokenize(corpus_of(["a"], tmp_path), byte_tokenizer(bos_token=None))) == [[EOS, 97, EOS]]
    with pytest.raises(tk.ToolkitError, match="no eos or sep token"):
        tk.tokenize(corpus_of(["a"], tmp_path), byte_tokenizer(eos_token=None))


def test_a_special_token_spelled_out_stays_text_and_the_tokenizer_is_unchanged(tmp_path):
    tokenizer = byte_tokenizer()
    assert stored(tk.tokenize(corpus_of(["a</s>"], tmp_path), tokenizer)) == [[BOS, *b"a</s>", EOS]]
    assert tokenizer.encode("a</s>") == [97, EOS]


@pytest.mark.slow
@pytest.mark.parametrize(("size", "ids", "dtype"), [(65536, [0, 65535], "<u2"), (70001, [65535, 65536, 70000], "<u4")])
def test_ids_of_a_large_vocabulary_do_not_wrap_around(tmp_path, size, ids, dtype):
    tokens = tk.tokenize(corpus_of([ids], tmp_path), byte_tokenizer(size))
    assert stored(tokens) == [ids]
    assert tk.CausalRows(tokens, 8)[0]["shift_labels"].tolist() == ids[1:]
    assert json.loads((tokens.folder / "info.json").read_text())["dtype"] == dtype


def test_an_added_token_counts_towards_the_width(tmp_path):
    tokenizer = byte_tokenizer(65536)
    tokenizer.add_tokens(["added"])
    assert stored(tk.tokenize(corpus_of(["added"], tmp_path), tokenizer)) == [[BOS, 65536, EOS]]


@pytest.mark.parametrize("wrong", [-100, 260])
def test_a_ready_id_outside_the_vocabulary_is_refused_with_its_place(tmp_path, wrong):
    with pytest.raises(tk.ToolkitError, match=f"document 2: token id {wrong} is outside 0 to 259"):
        tk.tokenize(corpus_of([[1, 2], [1, wrong]], tmp_path), byte_tokenizer())


def test_ready_ids_count_only_the_bytes_that_are_predicted(tmp_path):
    tokens = tk.tokenize(corpus_of([[BOS, *b"abc", EOS], list(b"abc")], tmp_path), byte_tokenizer())
    assert tokens.sizes.tolist() == [3, 2]


def test_an_encoders_ready_ids_get_only_the_marks_that_they_lack(tmp_path):
    corpus = corpus_of([[1, 2], [BOS, 1, 2], [1, 2, EOS], [BOS, 1, 2, EOS]], tmp_path)
    assert stored(tk.tokenize(corpus, byte_tokenizer(), masked=True)) == [[BOS, 1, 2, EOS]] * 4


def test_a_cache_hit_reads_nothing_and_still_tells_what_was_dropped(tmp_path, capsys):
    corpus = corpus_of([[BOS, EOS], "kept"], tmp_path)
    tk.tokenize(corpus, byte_tokenizer())
    assert "have no tokens: 1." in capsys.readouterr().err
    unreadable = replace(corpus, read=lambda events: pytest.fail("read again"))
    assert stored(tk.tokenize(unreadable, byte_tokenizer())) == [[BOS, *b"kept", EOS]]
    assert "have no tokens: 1." in capsys.readouterr().err


def test_a_tokenizer_with_the_same_vocabulary_but_other_rules_has_its_own_cache(tmp_path):
    corpus, lowering = corpus_of(["A"], tmp_path), byte_tokenizer()
    lowering.backend_tokenizer.normalizer = normalizers.Lowercase()
    assert stored(tk.tokenize(corpus, byte_tokenizer())) == [[BOS, 65, EOS]]
    assert stored(tk.tokenize(corpus, lowering)) == [[BOS, 97, EOS]]


def test_editing_a_file_gives_new_tokens(tmp_path):
    (tmp_path / "valid.txt").write_text("valid")
    settings = tk.RecipeSettings(data=tmp_path / "a.txt", eval_data=tmp_path / "valid.txt")
    for text in ("before", "behind"):
        (tmp_path / "a.txt").write_text(text)
        assert stored(tk.tokenize(tk.load_corpora(settings)[0], byte_tokenizer())) == [[BOS, *text.encode(), EOS]]


@pytest.mark.parametrize("name", ["ids.bin", "offsets.bin", "sizes.bin", "info.json"])
def test_a_damaged_token_cache_is_made_again(tmp_path, name):
    corpus = corpus_of(["abc", "d"], tmp_path)
    (tk.tokenize(corpus, byte_tokenizer()).folder / name).write_bytes(b"\0")
    assert stored(tk.tokenize(corpus, byte_tokenizer())) == [[BOS, *b"abc", EOS], [BOS, *b"d", EOS]]


def test_a_corpus_without_documents_is_refused(tmp_path):
    with pytest.raises(tk.ToolkitError, match="holds no text"):
        tk.tokenize(corpus_of([], tmp_path), byte_tokenizer())
