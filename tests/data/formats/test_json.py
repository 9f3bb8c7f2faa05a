import json

import pandas as pd
import pytest

import toolkit as tk

ROWS = [{"text": "café", "label": 1}, {"text": "NA", "label": 0}]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
CHAT = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "hello"}]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.txt"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_byte_order_mark_or_another_suffix_changes_nothing(read, name, encoding):
    assert read(name, LINES.encode(encoding)) == read(name, json.dumps(ROWS, indent=1).encode(encoding)) == ROWS


def test_a_text_file_of_json_stays_text_among_documents(read):
    assert read("a.txt", LINES, "documents") == [{"text": LINES}]
    assert read("a.txt", LINES, "conll") == read("a.txt", LINES, "pairs") == ROWS


def test_a_record_is_placed_by_its_line_or_its_number_in_the_array(read):
    read("a.json", "\n" + json.dumps(ROWS, indent=1))
    assert read.places == ["a.json, record 1", "a.json, record 2"]
    read("a.json", "\n" + "\n".join(json.dumps(row, indent=1) for row in ROWS))
    assert read.places == ["a.json, line 2", "a.json, line 6"]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "whole",
    [
        {"data": ROWS},
        {"reviews": ROWS},
        {"version": 2, "authors": [{"name": "A"}], "examples": ROWS},
        {"text": ["café", "NA"], "label": [1, 0]},
        *(json.loads(pd.DataFrame(ROWS).to_json(orient=way)) for way in ("columns", "index", "split")),
    ],
)
def test_rows_inside_one_object_are_found(read, whole, indent):
    assert read("a.json", json.dumps(whole, indent=indent)) == ROWS


@pytest.mark.parametrize("names", [("train", "test"), ("data", "more"), ("jan", "feb")])
def test_one_of_several_lists_has_to_be_named(read, names):
    with pytest.raises(tk.ToolkitError, match=f"a.json@{names[0]}"):
        read("a.json", json.dumps({names[0]: ROWS[:1], names[1]: ROWS[1:]}))
    assert read(f"a.json@{names[1]}") == ROWS[1:]
    with pytest.raises(tk.ToolkitError, match="list under 'other'"):
        read("a.json@other")


@pytest.mark.parametrize(
    "record",
    [
        {"messages": CHAT},
        {"messages": [turn | {"mood": "good"} for turn in CHAT]},
        {"conversations": [{"from": "human", "value": "hi"}]},
        {"tokens": ["a", "b"], "tags": ["O", "O"]},
        {"text": "a", "items": [{"n": 1}]},
        {"chosen": CHAT[0], "rejected": CHAT[1]},
        {"translation": {"en": "a", "de": "b"}},
    ],
)
def test_a_lone_record_is_not_taken_for_a_wrapper(read, record):
    assert read("a.json", json.dumps(record)) == [record]


def test_bare_strings_and_conversations_get_names(read):
    assert read("a.json", '["a", "b"]') == [{"text": "a"}, {"text": "b"}]
    assert read("a.jsonl", f"{json.dumps(CHAT)}\n" * 2) == [{"messages": CHAT}] * 2
    assert read("a.json", json.dumps([CHAT, CHAT], indent=1)) == [{"messages": CHAT}] * 2
    assert read("a.json", json.dumps(CHAT, indent=1)) == [{"messages": CHAT}]
    table = [turn | {"label": 1} for turn in CHAT]
    assert read("a.json", json.dumps(table)) == table


def test_names_lose_their_spaces_and_odd_values_become_plain(read):
    assert read("a.jsonl", r'{" text ": "a\ud83d", "label": NaN}') == [{"text": "a\ufffd", "label": None}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[\n{"a": 1}\n{"a": 2}]', "line 3: not valid JSON"),
        ('[\n{"a": 1},\n{"a": 2}', "line 3: not valid JSON"),
        ('{"a": 1}\n7\n', "line 2: expected a record"),
        ('{"a": 1, "a ": 2}', "line 1: .*differ only in spaces"),
        pytest.param('{"a": ' + "[" * 150 + "]" * 150 + "}", "line 1: nested more than 100", id="deep"),
        pytest.param('{"a": ' + "[" * 100_000 + "}", "line 1: not valid JSON", id="deeper than the stack"),
    ],
)
def test_a_broken_record_is_refused_with_its_file_and_line(read, content, message):
    with pytest.raises(tk.ToolkitError, match=f"a.json, {message}"):
        read("a.json", content)


def test_a_list_of_texts_on_each_line_is_not_flattened(read):
    with pytest.raises(tk.ToolkitError, match="line 1: expected a record"):
        read("a.jsonl", '["a", "b"]\n["c", "d"]\n')
