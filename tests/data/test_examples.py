import os
import pickle
import random

import pytest

import toolkit as tk
from tests.support import tasks


def load(data, kind=tk.ClassificationEncoder, **changes):
    encoder = kind(tasks.tokenizer(), tk.ClassifySettings(data=data, **{"max_length": 64} | changes))
    train, valid = tk.load_examples(encoder)
    return encoder, train, valid


def texts(examples):
    return sorted(example["text"] for example in examples)


def test_the_held_out_tenth_depends_on_content_alone_and_shares_no_input_with_training():
    rows = [{"text": f"text {n % 150}", "label": n % 2} for n in range(200)]
    _, train, valid = load(rows)
    assert sorted(example["index"] for example in [*train, *valid[""]]) == list(range(200))
    assert len(valid[""]) in (20, 21)
    assert not {*texts(train)} & {*texts(valid[""])}
    random.Random(0).shuffle(rows)
    assert texts(load(rows, seed=5)[2][""]) == texts(valid[""])
    assert list(pickle.loads(pickle.dumps(train))) == list(train)


def test_every_label_keeps_an_example_in_training():
    rows = [{"text": f"text {n}", "label": f"rare {n}" if n < 80 else "common"} for n in range(100)]
    encoder, train, valid = load(rows, task="single_label")
    assert len(valid[""]) == 10
    assert len({example["label"] for example in train}) == len(encoder.labels) == 81
    with pytest.raises(tk.ToolkitError, match="too few distinct examples"):
        load(rows[:5])


def test_an_edit_makes_new_examples_and_a_move_does_not(tmp_path, capsys):
    file = tmp_path / "a.csv"
    file.write_text("text,label\n" + "".join(f"text {n},{n % 2}\n" for n in range(20)) + ",1\n")
    first, status = load(file)[1], file.stat()
    file.write_text(file.read_text().replace("text 1", "text X"))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    second = load(file)[1]
    assert first.fingerprint != second.fingerprint
    assert any("X" in text for text in texts(second))
    capsys.readouterr()
    assert load(file.rename(tmp_path / "b.csv"))[1].folder == second.folder
    assert "have no text: 1 (first: line 22)" in capsys.readouterr().err
    assert load(tmp_path / "b.csv", max_length=8)[1].folder != second.folder


def test_a_users_encoder_is_not_served_anothers_cache():
    class Shouting(tk.ClassificationEncoder):
        def encode(self, row, tell):
            for encoded in super().encode(row, tell):
                yield encoded._replace(example=encoded.example | {"text": encoded.example["text"].upper()})

    rows = tasks.records("classify", 20)
    assert texts(load(rows, Shouting)[1]) == sorted(text.upper() for text in texts(load(rows)[1]))


def test_preview_gives_percentiles_and_counts_and_leaves_no_control_codes(capsys):
    rows = [{"text": "\x1b" + "x" * n, "label": n % 2} for n in range(100)] + [{"text": " ", "label": 0}]
    load(rows, eval_data=rows[:2], allow_overlap=True, max_length=97, preview=True)
    shown = capsys.readouterr().out
    assert "<s>\\x1b ⟦0⟧" in shown
    assert "Training: 100 examples. Tokens: median 51, 90% 91, 99% 97, longest 97.\n" in shown
    assert "Of 101 records read: 4 cut, 1 dropped." in shown


def test_a_stored_example_keeps_its_values_exactly():
    values = {"float": 0.1234567890123456, "large": 2**70, "mixed": [1, "é", None, {"a": []}]}

    class Exact(tk.ClassificationEncoder):
        def encode(self, row, tell):
            for encoded in super().encode(row, tell):
                yield encoded._replace(example=encoded.example | {"values": values})

    _, train, _ = load(tasks.records("classify", 20), Exact)
    assert train[0]["values"] == train[-1]["values"] == values
