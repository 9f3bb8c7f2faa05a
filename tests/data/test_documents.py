import bz2
import gzip
import json
import lzma
from collections import Counter

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import toolkit as tk
from toolkit.data import readers

TEXT = "The café — “open”.\n\n\tSecond line \nno end"
TEXTS = ["The café opened.\nTwo lines", "NA", "a\u2028b\x85c"]
RECORDS = [{"id": f"n{number}", "text": text} for number, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
COMPRESS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


@pytest.fixture
def read(tmp_path):
    def read(name, content, **flags):
        path = tmp_path / name
        if isinstance(content, list):
            pq.write_table(pa.Table.from_pylist(content), path, row_group_size=2)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        _, scored = tk.load_corpora(tk.RecipeSettings(data=path, eval_only=True, ignore_columns=["*"], **flags))
        return [document.content for document in scored[""].read(read.events)]

    read.events = Counter()
    return read


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_a_text_file_reads_the_same_however_it_was_saved(read, encoding, newline):
    assert read("a.txt", TEXT.replace("\n", newline).encode(encoding)) == [TEXT]
    assert len(read.events) == (encoding == "cp1252")


def test_the_encoding_is_found_although_the_first_accent_comes_late(read):
    text = "plain line\n" * 100_000 + "café\n"
    assert "".join(read("a.txt", text.encode("cp1252"))) == text


@pytest.mark.parametrize(("encoding", "text"), [("cp1251", "Привет, мир"), ("shift_jis", "こんにちは世界")])
def test_another_script_is_not_misread_as_western(read, encoding, text):
    data = f"title\n{text}".encode(encoding)
    assert read("a.txt", data) == read("a.txt", data, encoding=encoding) == [f"title\n{text}"]


def test_a_bad_byte_in_utf8_is_refused_with_its_line(read):
    with pytest.raises(tk.ToolkitError, match=r"a\.txt, line 3: not valid utf-8"):
        read("a.txt", "é\né\n".encode() + b"\xff\n")


def test_an_unknown_encoding_and_cut_utf16_are_refused(read):
    with pytest.raises(tk.ToolkitError, match="--encoding klingon is unknown"):
        read("a.txt", "a", encoding="klingon")
    with pytest.raises(tk.ToolkitError, match=r"a\.txt is not valid utf-16"):
        read("a.txt", "abc".encode("utf-16")[:-1])


def test_a_huge_text_file_is_cut_at_line_ends_and_loses_nothing(read, monkeypatch):
    monkeypatch.setattr(readers, "LONGEST_DOCUMENT", 10)
    pieces = ["abc\ndef\n", "ghi\n", "0123456789", "012\nend"]
    assert read("a.txt", "".join(pieces)) == pieces


@pytest.mark.parametrize(
    "content",
    [
        LINES,
        LINES.rstrip("\n"),
        "\n" + LINES.replace("\n", "\r\n\r\n"),
        "".join("\ufeff" + line + "\n" for line in LINES.split("\n")),
        LINES.encode("utf-16"),
        LINES.replace('"text"', '" Text"'),
        json.dumps(RECORDS),
        json.dumps(RECORDS, indent=2),
        json.dumps(TEXTS),
        "\n".join(map(json.dumps, TEXTS)),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    ],
    ids=range(11),
)
@pytest.mark.parametrize("name", ["a.jsonl", "a.JSON"])
def test_json_reads_the_same_in_any_layout_under_either_suffix(read, name, content):
    assert read(name, content) == TEXTS
    assert not read.events


def test_a_json_object_may_break_across_lines_anywhere(read):
    assert read("a.json", '{"id": 1,\n "text": "a"}') == ["a"]


@pytest.mark.parametrize("suffix", COMPRESS)
def test_compressed_files_read_like_plain_ones_and_a_cut_one_is_refused(read, suffix):
    assert read(f"a.txt.{suffix}", COMPRESS[suffix](TEXT.encode())) == [TEXT]
    data = COMPRESS[suffix](LINES.encode())
    assert read(f"a.jsonl.{suffix}", data) == TEXTS
    for broken in (data[:-20], LINES):
        with pytest.raises(tk.ToolkitError, match=rf"Could not read .*a\.jsonl\.{suffix}"):
            read(f"a.jsonl.{suffix}", broken)


def test_parquet_gives_every_row_and_a_broken_file_is_named(read):
    assert read("a.parquet", RECORDS) == TEXTS
    with pytest.raises(tk.ToolkitError, match=r"a\.parquet is not a readable Parquet file"):
        read("a.parquet", "not parquet")


def test_empty_documents_are_dropped_and_counted(read):
    assert read("a.jsonl", '{"text": null}\n{"text": "a"}\n{"text": ""}\n{"text": " \\n"}\n') == ["a"]
    assert read.events == {"empty documents dropped": 3}


def test_half_an_emoji_is_replaced(read):
    assert read("a.jsonl", r'{"text": "a\ud83d b \ud83d\ude00"}') == ["a\ufffd b 😀"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_column_is_named_or_is_the_only_text(read, name):
    def saved(record):
        return [record] if name.endswith("parquet") else json.dumps(record)

    assert read(name, saved({"title": "t", "text": "x"}), text_column="TITLE") == ["t"]
    assert not read.events
    assert read(name, saved({"n": 1, "story": "s"})) == ["s"]
    with pytest.raises(tk.ToolkitError, match=r"'title', 'story'\. Name one with --text-column"):
        read(name, saved({"title": "t", "story": "s"}))
    with pytest.raises(tk.ToolkitError, match="no column 'body'"):
        read(name, saved({"text": "x"}), text_column="body")


@pytest.mark.parametrize("streaming", [False, True])
def test_a_column_of_classes_is_not_taken_for_a_second_text(streaming):
    data = datasets.Dataset.from_dict({"story": TEXTS, "kind": [0, 1, 0]})
    data = data.cast_column("kind", datasets.ClassLabel(names=["even", "odd"]))
    _, scored = tk.load_corpora(tk.RecipeSettings(data=data, eval_only=True), streaming=streaming)
    assert [document.content for document in scored[""].read(Counter())] == TEXTS


def test_a_stream_whose_features_are_unknown_is_read():
    data = datasets.IterableDataset.from_generator(RECORDS.__iter__)
    _, scored = tk.load_corpora(tk.RecipeSettings(data=data, eval_only=True), streaming=True)
    assert [document.content for document in scored[""].read(Counter())] == TEXTS


def test_ready_ids_are_read_without_their_padding(read):
    records = [
        {"input_ids": [0, 5, 6], "attention_mask": [0, 1, 1]},
        {"input_ids": [7, 0, 0], "attention_mask": [1, 1, 0]},
    ]
    assert read("a.parquet", records) == read("a.json", json.dumps(records)) == [[5, 6], [7, 0]]
    assert read("a.jsonl", "[5, 6]\n[7, 0]\n") == read("a.json", "[[5, 6], [7, 0]]") == [[5, 6], [7, 0]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"text": "a"}\n\n{"text": "b\n', "line 3: not valid JSON"),
        ('{"text": "a\n{"text": "b"}\n', "line 1: not valid JSON"),
        ('\n[\n{"text": "a"},\n{"text": oops}\n]', "line 4: not valid JSON"),
        ('{"text": "a"}\n{"txet": "b"}\n', "line 2: no 'text'"),
        ('{"text": "a"}\n{"text": 7}\n', "line 2: expected text or a list of token ids, but found 7"),
        ('[{"text": "a"}, {"text": ["b"]}]', "record 2: expected text"),
        ('{"input_ids": [1.5, 2]}', "line 1: expected text"),
        ('{"input_ids": [1, 2, 3], "attention_mask": [1, 1]}', "line 1: the attention_mask"),
        ("[1, 2]\n[3, null]\n", "line 2: expected a record"),
        pytest.param('{"text": ' + "[" * 100_000, "line 1: not valid JSON", id="nested too deep"),
    ],
)
def test_a_broken_record_is_refused_with_its_file_and_line(read, content, message):
    with pytest.raises(tk.ToolkitError, match=rf"a\.jsonl, {message}"):
        read("a.jsonl", content)


def test_an_oversized_record_is_refused(read, monkeypatch):
    monkeypatch.setattr(readers, "LONGEST_JSON", 40)
    with pytest.raises(tk.ToolkitError, match="line 1: over 40 characters"):
        read("a.jsonl", json.dumps({"text": "a" * 50}))
    with pytest.raises(tk.ToolkitError, match="Save it as JSON lines"):
        read("a.json", json.dumps(["a"] * 20, indent=1))
