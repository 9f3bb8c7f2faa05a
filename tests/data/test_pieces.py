"""A source's pieces, read one by one, hold what the source holds."""

import errno
import gzip
import json
from collections import Counter

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import toolkit as tk
from tests.support.text import prose
from toolkit.data import corpus
from toolkit.data.corpus import Document

TEXTS = [prose(1 + number % 9, number) for number in range(50)]
LINES = "".join(json.dumps({"Text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(corpus, "PIECE_BYTES", 61)
    monkeypatch.setattr(corpus, "PIECE_ROWS", 7)
    monkeypatch.setattr(corpus, "WAITS", (0, 0))
    monkeypatch.setattr(corpus, "PEEK_BYTES", 24)


def read(spec, tmp_path):
    """The number of pieces, and their documents, read from the last piece to the first."""
    settings = tk.RecipeSettings(data=spec, cache_dir=tmp_path / "cache", eval_only=True, ignore_columns=["*"])
    found = tk.load_corpora(settings, streaming=True)[0].pieces
    backwards = [[text for text, _ in found.read(number, Counter())] for number in reversed(range(found.count))]
    return found.count, [text for piece in reversed(backwards) for text in piece]


@pytest.mark.parametrize(
    ("name", "content", "is_cut"),
    [
        ("a.jsonl", LINES.encode(), True),
        ("a.json", ("\n" + LINES.replace("\n", "\r\n\r\n").strip()).encode("utf-8-sig"), True),
        ("a.jsonl", LINES.encode("cp1252"), True),
        ("a.jsonl", LINES.encode("utf-16"), False),
        ("a.jsonl", LINES.replace("\n", "\r").encode(), False),
        ("a.jsonl.gz", gzip.compress(LINES.encode()), False),
        ("a.json", json.dumps([{"text": text} for text in TEXTS]).encode(), False),
        ("a.json", json.dumps({"data": [{"text": text} for text in TEXTS]}).encode() + b"\n", False),
        ("a.json", json.dumps([{"text": text} for text in TEXTS], indent=1).encode(), False),
        ("a.csv", "\n".join(["text,n", *(f'"{text}",1' for text in TEXTS)]).encode(), False),
    ],
)
def test_each_record_is_in_one_piece(tmp_path, name, content, is_cut):
    (tmp_path / name).write_bytes(content)
    count, texts = read(tmp_path / name, tmp_path)
    assert (count > 10, texts) == (is_cut, TEXTS)


@pytest.mark.parametrize("text", ["\n".join(TEXTS), " ".join(TEXTS), "日本語のテキスト" * 40])
def test_plain_text_is_cut_between_characters_even_with_no_lines_or_words(tmp_path, text):
    (tmp_path / "a.txt").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    _, texts = read(tmp_path / "a.txt", tmp_path)
    assert "".join(texts) == text
    assert max(len(piece.encode()) for piece in texts) <= 61 + 24


def test_row_groups_stored_rows_and_a_hub_data_sets_shards_are_pieces(tmp_path):
    pq.write_table(pa.table({"text": TEXTS}), tmp_path / "a.parquet", row_group_size=9)
    assert read(tmp_path / "a.parquet", tmp_path) == (6, TEXTS)
    datasets.Dataset.from_dict({"text": TEXTS}).save_to_disk(tmp_path / "stored")
    assert read(tmp_path / "stored", tmp_path) == (8, TEXTS)
    (tmp_path / "hub/data").mkdir(parents=True)
    for number in range(5):
        shard = pa.table({"text": TEXTS[10 * number : 10 * number + 10]})
        pq.write_table(shard, tmp_path / f"hub/data/train-0000{number}-of-00005.parquet")
    assert read(f"{tmp_path / 'hub'}@train", tmp_path) == (5, TEXTS)


def test_a_broken_record_is_named_by_its_byte(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(LINES.encode() + b'{"Text": oops}\n')
    with pytest.raises(tk.ToolkitError, match=f"a.jsonl, from byte {len(LINES.encode()):,}: not valid JSON"):
        read(tmp_path / "a.jsonl", tmp_path)


def failing_at(places, error):
    def piece(_, events):
        for place in range(5):
            if places and places[0] == place:
                places.pop(0)
                raise tk.ToolkitError("Could not read it.") from error
            events["dropped"] += 1
            yield Document(str(place), "")

    return piece


def test_a_passing_error_loses_and_repeats_nothing(capsys):
    found = list(corpus.read_with_retries(failing_at([2, 1, 3, 3, 4], OSError(errno.EIO, "I/O error")), 0, skip=1))
    assert [document and document.content for document, _ in found] == ["1", "2", "3", "4", None]
    assert sum(events["dropped"] for _, events in found) == 4
    assert capsys.readouterr().err.count("will be tried again") == 5


@pytest.mark.parametrize(
    ("error", "message", "tries"), [(ConnectionError(), "3 times in a row", 3), (gzip.BadGzipFile(), "^Could not", 1)]
)
def test_a_lasting_error_ends_the_reading(error, message, tries):
    places = [2] * 9
    with pytest.raises(tk.ToolkitError, match=message):
        list(corpus.read_with_retries(failing_at(places, error), 0))
    assert len(places) == 9 - tries


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
def test_a_compressed_stream_whose_first_accent_comes_late_is_read_right(tmp_path, encoding):
    texts = ["plain " * 200] * 2000 + ["café", "naïve"]
    text = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\r\n" for text in texts)
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(text.encode(encoding)))
    assert read(tmp_path / "a.jsonl.gz", tmp_path) == (1, texts)
