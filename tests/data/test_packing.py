import math
import pickle
import random
from itertools import pairwise

import pytest

import toolkit as tk
from tests.support.text import BOS, EOS, byte_tokenizer, corpus_of, prose

PACKINGS = ["apart", "joined", "none"]
WIDTHS = [4, 5, 7, 16, 1000]


@pytest.fixture(scope="module", params=range(6))
def numbered(request, tmp_path_factory):
    """Documents of ready ids, in which no id appears twice, and their tokens."""
    draw, ids = random.Random(request.param), iter(range(256))
    lengths = [draw.choice([2, 2, 3, 5, 6, 8, 17, 25]) for _ in range(draw.randint(1, 10))]
    documents = [[next(ids) for _ in range(length)] for length in lengths]
    return documents, corpus_of(documents, tmp_path_factory.mktemp("cache"))


def rows_of(corpus, width, packing="apart"):
    return tk.CausalRows(tk.tokenize(corpus, byte_tokenizer()), width, packing)


@pytest.mark.parametrize("packing", PACKINGS)
def test_every_token_but_a_documents_first_is_a_target_once_after_its_own_predecessor(numbered, packing):
    documents, corpus = numbered
    expected = [pair for ids in documents for pair in pairwise(ids)]
    for width in WIDTHS:
        rows = rows_of(corpus, width, packing)
        assert [pair for row in rows for pair in zip(row["input_ids"], row["shift_labels"], strict=True)] == expected
        assert rows.token_count == len(expected)


@pytest.mark.parametrize("packing", ["apart", "joined"])
def test_packed_rows_are_full_but_for_the_last(numbered, packing):
    documents, corpus = numbered
    for width in WIDTHS:
        full, rest = divmod(sum(len(ids) - 1 for ids in documents), width)
        assert [len(row["input_ids"]) for row in rows_of(corpus, width, packing)] == [width] * full + [rest] * (
            rest > 0
        )


def test_positions_restart_at_each_row_and_document_and_nowhere_else(numbered):
    documents, corpus = numbered
    firsts = {ids[0] for ids in documents}
    for width in WIDTHS:
        for row in rows_of(corpus, width):
            expected = []
            for token in row["input_ids"]:
                expected.append(0 if token in firsts or not expected else expected[-1] + 1)
            assert row["position_ids"].tolist() == expected
    assert "position_ids" not in rows_of(corpus, 8, "joined")[0]


def test_unpacked_rows_hold_one_document_each(numbered):
    documents, corpus = numbered
    for width in WIDTHS:
        expected = [ids[:-1][start : start + width] for ids in documents for start in range(0, len(ids) - 1, width)]
        assert [row["input_ids"].tolist() for row in rows_of(corpus, width, "none")] == expected


def test_an_encoders_rows_hold_each_token_once_between_the_two_marks(numbered):
    documents, corpus = numbered
    tokens = tk.tokenize(corpus, byte_tokenizer(), masked=True)
    for width in WIDTHS:
        room = width - 2
        expected = [[BOS, *ids[start : start + room], EOS] for ids in documents for start in range(0, len(ids), room)]
        assert [row["input_ids"].tolist() for row in tk.MaskedRows(tokens, width)] == expected


@pytest.mark.parametrize("packing", PACKINGS)
def test_the_rows_bytes_add_up_to_the_texts(tmp_path, packing):
    texts = [prose(words, words) + "語" for words in (1, 30, 2, 9)]
    for width in WIDTHS:
        total = math.fsum(row["bytes"] for row in rows_of(corpus_of(texts, tmp_path), width, packing))
        assert total == pytest.approx(len("".join(texts).encode()), rel=1e-12)


def test_rows_index_like_a_list(tmp_path):
    rows = rows_of(corpus_of(["abcde"], tmp_path), 4)
    assert rows[-1]["shift_labels"].tolist() == [ord("e"), EOS]
    with pytest.raises(IndexError):
        rows[2]


def test_a_worker_is_sent_the_caches_place_not_its_tokens(tmp_path):
    rows = rows_of(corpus_of(["ab" * 20_000], tmp_path), 4)
    sent = pickle.dumps(rows)
    assert len(sent) < 2000
    assert pickle.loads(sent)[1]["input_ids"].tolist() == list(b"baba")


def test_writing_into_a_row_leaves_the_data_as_it_was(tmp_path):
    rows = rows_of(corpus_of(["abc"], tmp_path), 8)
    row = rows[0]
    row["shift_labels"][:] = -100
    assert row["input_ids"].tolist() == [BOS, *b"abc"]
    assert rows[0]["shift_labels"].tolist() == [*b"abc", EOS]


def test_the_fingerprint_follows_the_rows_and_not_the_caches_place(tmp_path):
    def mark(texts, width=8, packing="apart", cache="a"):
        return rows_of(corpus_of(texts, tmp_path / cache), width, packing).fingerprint

    assert mark(["ab", "c"]) == mark(["ab", "c"], cache="b")
    others = [mark(["ab", "c"]), mark(["a", "bc"]), mark(["ab", "c"], 9), mark(["ab", "c"], 8, "joined")]
    assert len({*others, mark([[1, 2, 3], [4, 5]]), mark([[1, 2], [3, 4, 5]])}) == 6
