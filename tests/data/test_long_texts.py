"""A tokenizer never gets the whole of a long text, and the tokens are the same as if it had."""

import gzip

import pytest
from tokenizers import pre_tokenizers

import toolkit as tk
from tests.support import tasks
from tests.support.text import corpus_of, prose
from toolkit.data import readers, tokens

TEXT = prose(20_000)


@pytest.mark.parametrize("marks_the_start", [False, True])
@pytest.mark.parametrize("text", [TEXT, TEXT.replace(" ", ",\n")])
def test_chunks_give_the_tokens_of_the_whole(text, marks_the_start, tmp_path, monkeypatch):
    tokenizer = tk.train_bpe(corpus_of([TEXT], tmp_path), 400)
    if marks_the_start:
        tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    monkeypatch.setattr(tokens, "CHUNK", 5000)
    chunks = list(tokens.ids_by_chunk(text, lambda texts: tokenizer(texts, add_special_tokens=False).input_ids))
    assert len(chunks) > 20
    assert [token for piece in chunks for token in piece] == tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize(
    ("kind", "record"),
    [
        (tk.ClassificationEncoder, lambda text, n: {"text": text, "label": n}),
        (tk.Seq2SeqEncoder, lambda text, n: {"source": text, "target": text}),
        (tk.ReplyEncoder, lambda text, n: {"instruction": "Say", "output": text}),
        (tk.PreferenceEncoder, lambda text, n: {"prompt": "Say", "chosen": text, "rejected": "!" + text}),
    ],
)
def test_what_will_be_cut_off_is_not_tokenised(kind, record, monkeypatch):
    tokenizer = tasks.chat_tokenizer()
    given = []
    call = type(tokenizer).__call__

    def measured(self, *texts, **options):
        given.append(len(str((texts, options))))
        return call(self, *texts, **options)

    monkeypatch.setattr(type(tokenizer), "__call__", measured)
    _, (long, short) = tasks.encode(kind, tokenizer, [record(TEXT, 0), record(TEXT[:99], 1)], max_length=64)
    assert long.get("chosen", long)["input_ids"] == short.get("chosen", short)["input_ids"]
    assert max(given) < len(TEXT) / 3


def test_an_endless_line_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "LONGEST_TEXT_LINE", 2_000_000)
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"a" * 4_000_000))
    with pytest.raises(tk.ToolkitError, match="has a line of over 2,000,000 characters"):
        tk.load_corpora(tk.RecipeSettings(data=tmp_path / "a.txt.gz"))
