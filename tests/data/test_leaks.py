"""What is scored is not trained on, and a score counts every row of its data."""

from collections import Counter

import datasets
import pytest
from tokenizers import normalizers

import toolkit as tk
from tests.support import tasks
from tests.support.processes import launch
from tests.support.text import prose

TEXTS = [prose(8, seed) for seed in range(200)]
SPACED = TEXTS + [f" {text.replace(' ', '  ')}\n" for text in TEXTS]


def words(texts):
    return {" ".join(text.split()) for text in texts}


def uncased():
    tokenizer = tasks.chat_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.BertNormalizer(lowercase=True)
    return tokenizer


def as_examples(sources, scored=None, **changes):
    def rows(texts):
        return [{"text": text, "label": len(text.split()[0]) % 2} for text in texts]

    settings = tk.ClassifySettings(data=[*map(rows, sources)], eval_data=rows(scored or []), max_length=512, **changes)
    train, valid = tk.load_examples(tk.ClassificationEncoder(uncased(), settings))
    sides = getattr(train, "sources", {"": train}), valid
    return [[example["text"] for part in side.values() for example in part] for side in sides]


def as_documents(sources, scored=None, streaming=False, **changes):
    data = [[{"text": text} for text in texts] for texts in sources]
    settings = tk.RecipeSettings(data=data, eval_data=[{"text": text} for text in scored or []], **changes)
    return both_sides(settings, streaming)


def as_stream(sources, scored=None, **changes):
    return as_documents(sources, scored, streaming=True, **changes)


def both_sides(settings, streaming=False):
    """A stream's training documents are read from its pieces, as a run reads them."""
    train, valid = tk.load_corpora(settings, streaming=streaming)
    if streaming:
        pieces = [part.pieces for part in train.sources.values()]
        trained = [item for own in pieces for number in range(own.count) for item in own.read(number, Counter())]
    else:
        trained = train.read(Counter())
    scored = [item for part in valid.values() for item in part.read(Counter())]
    return [[item.content for item in side] for side in (trained, scored)]


SPLITS = pytest.mark.parametrize("split", [as_examples, as_documents, as_stream])


@SPLITS
@pytest.mark.parametrize(("sources", "weights"), [([SPACED], []), ([TEXTS[:60], TEXTS], [1, 1])])
def test_no_words_fall_on_both_sides_unless_held_out_by_text(split, sources, weights):
    for rule in ("tokens", "words"):
        train, valid = split(sources, weights=weights, held_out_by=rule, allow_overlap=True)
        assert words(valid)
        assert words(train) == words(TEXTS) - words(valid)
    train, valid = split(sources, weights=weights, held_out_by="text", allow_overlap=True)
    assert words(train) & words(valid)


@SPLITS
def test_case_and_accents_do_not_cross_the_held_out_split(split):
    def plain(texts):
        return {text.lower().replace("é", "e") for text in texts}

    sources = [TEXTS + [text.upper().replace("E", "É") for text in TEXTS]]
    train, valid = split(sources)
    assert plain(train) == plain(TEXTS) - plain(valid) != plain(TEXTS)
    train, valid = split(sources, held_out_by="words")
    assert plain(train) & plain(valid)


@SPLITS
def test_evaluation_rows_are_left_out_of_training_unless_overlap_is_allowed(split):
    scored = [TEXTS[0], TEXTS[1].upper(), "new words"]
    assert split([TEXTS[:9]], scored) == [TEXTS[2:9], scored]
    assert split([TEXTS[:9]], scored, allow_overlap=True)[0] == TEXTS[:9]
    with pytest.raises(tk.ToolkitError, match="--allow-overlap"):
        split([TEXTS[:9]], TEXTS[:20])


@pytest.mark.parametrize(
    ("kind", "row"),
    [
        (tk.ClassificationEncoder, lambda text, n: {"text": text, "label": n % 2}),
        (tk.Seq2SeqEncoder, lambda text, n: {"source": text, "target": str(n)}),
        (tk.ReplyEncoder, lambda text, n: {"instruction": text, "output": f"reply {n}"}),
        (tk.PreferenceEncoder, lambda text, n: {"prompt": text, "chosen": f"a{n}", "rejected": "b"}),
        (tk.TaggingEncoder, lambda text, n: {"tokens": text.split(), "tags": ["O", "B-X"]}),
    ],
)
def test_every_encoder_compares_inputs_by_their_tokens(kind, row, capsys):
    data = [row(f"text {n}", n) for n in range(6)]
    _, (train, _) = tasks.encode(
        kind, uncased(), data, eval_data=[row("TEXT 2", 7), row("téxt 4", 8)], allow_overlap=False
    )
    assert [example["index"] for example in train] == [0, 1, 3, 5]
    assert "also scored: 2." in capsys.readouterr().err


def test_texts_that_differ_only_past_the_cut_are_one_input():
    data = [{"text": f"{n} " * 9 + "one", "label": n % 2} for n in range(4)]
    scored = [{"text": "2 " * 9 + "other", "label": 0}]
    _, (train, _) = tasks.encode(
        tk.ClassificationEncoder, tasks.tokenizer(), data, eval_data=scored, max_length=16, allow_overlap=False
    )
    assert [example["index"] for example in train] == [0, 1, 3]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_line_of_a_text_file_is_a_row(tmp_path, streaming):
    lines = ["Heading\n", *(f"this is line number {n}\n" for n in range(9))]
    (tmp_path / "a.txt").write_text("".join(lines))
    (tmp_path / "b.txt").write_text("".join(lines[:4]))
    trained, _ = both_sides(tk.RecipeSettings(data=tmp_path / "a.txt", eval_data=tmp_path / "b.txt"), streaming)
    assert trained == ["".join(lines[:1] + lines[4:])]


def folder_of(tmp_path, names):
    for name in names:
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / name).write_text(f"{name} " * 20)
    return tmp_path / "data"


def file_names(settings, streaming=False):
    return [sorted({text.split()[0] for text in side}) for side in both_sides(settings, streaming)]


@pytest.mark.parametrize(
    ("trained", "scored", "others"),
    [
        (["train.txt"], ["valid.txt"], ["test.txt", "README.md"]),
        (["wiki.train.tokens"], ["wiki.test.tokens"], []),
        (["train/a.txt", "train/b.txt"], ["val/c.txt"], ["vocab.txt"]),
        (["c4-train.00.txt", "c4-train.01.txt"], ["c4-validation.00.txt"], []),
    ],
)
def test_pretraining_reads_a_folder_by_its_splits(tmp_path, trained, scored, others):
    data = folder_of(tmp_path, trained + scored + others)
    assert file_names(tk.RecipeSettings(data=data)) == [trained, scored]
    assert file_names(tk.RecipeSettings(data=data), streaming=True) == [trained, scored]
    whole = tk.RecipeSettings(data=data, folders_have_splits=False, allow_overlap=True)
    assert file_names(whole)[0] == sorted(trained + scored + others)


@pytest.mark.parametrize(
    "names",
    [["night_train.txt", "test_x.py", "a.txt"], ["train.py", "test.py", "model.py"], ["train.txt", "bus.txt"]],
)
def test_a_corpus_whose_names_happen_to_hold_such_words_is_read_whole(tmp_path, names):
    assert file_names(tk.RecipeSettings(data=folder_of(tmp_path, names)))[0] == sorted(names)


def test_pretraining_scores_a_data_sets_validation_split():
    parts = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("train", "validation", "test")}
    assert file_names(tk.RecipeSettings(data=datasets.DatasetDict(parts))) == [["train"], ["validation"]]


def test_predicting_reads_every_split_of_a_folder(tmp_path):
    for name in ("train", "test"):
        tasks.write_jsonl(tmp_path / f"{name}.jsonl", [{"prompt": name}])
    settings = tk.ReplySettings(predict=tmp_path, max_length=99, cache_dir=tmp_path / "cache")
    _, sets = tk.load_examples(tk.ReplyEncoder(tasks.chat_tokenizer(), settings))
    assert [example["record"]["prompt"] for example in sets[""]] == ["test", "train"]


def test_a_test_file_is_trained_on_only_on_purpose(tmp_path):
    data = folder_of(tmp_path, ["train.txt", "dev.txt", "test.txt"])
    for given in (f"{data}/*.txt", [data / "train.txt", data / "dev.txt"]):
        with pytest.raises(tk.ToolkitError, match=r"dev\.txt.*--allow-overlap"):
            tk.load_corpora(tk.RecipeSettings(data=given))
    assert len(file_names(tk.RecipeSettings(data=f"{data}/*.txt", allow_overlap=True))[0]) == 3
    final = tk.RecipeSettings(data=f"{data}/*.txt", eval_data=data / "test.txt")
    assert file_names(final) == [["dev.txt", "train.txt"], ["test.txt"]]


@SPLITS
def test_eval_only_scores_all_of_the_data_unless_it_is_the_runs_own(split):
    if split is as_examples:
        rows = [{"text": text, "label": len(text.split()[0]) % 2} for text in TEXTS]

        def scored(**changes):
            settings = tk.ClassifySettings(data=rows, max_length=512, **changes)
            return [
                example["text"] for example in tk.load_examples(tk.ClassificationEncoder(uncased(), settings))[1][""]
            ]
    else:

        def scored(**changes):
            return split([TEXTS], **changes)[1]

    assert scored(eval_only=True) == TEXTS
    assert scored(eval_only=True, scores_held_out=True) == scored() != TEXTS


@pytest.mark.parametrize(("name", "accuracy"), [("classify", "accuracy"), ("preference", "reward_accuracy")])
def test_a_dropped_evaluation_row_is_counted_and_is_wrong(tmp_path, name, accuracy):
    values = tasks.workplace(name, tmp_path) | {"steps": 3, "where": ["fold=1"]}
    tasks.write_jsonl(values["data"], [row | {"fold": 1} for row in tasks.records(name, 17)])
    rows = [row | {"fold": 1} for row in tasks.records(name, 7, seed=1)]
    empty = [rows[0] | {"text" if name == "classify" else "chosen": " "}] * 3
    files = {"clean": rows, "holes": [*empty, *rows, rows[0] | {"fold": 2}]}
    sets = [tasks.write_jsonl(tmp_path / f"{stem}.jsonl", lines) for stem, lines in files.items()]
    results = tasks.run(name, values, eval_data=sets)
    right = results[f"eval_clean_{accuracy}"] * 7
    assert right > 0
    assert [results[f"eval_{prefix}dropped"] for prefix in ("", "clean_", "holes_")] == [3, 0, 3]
    assert results[f"eval_holes_{accuracy}"] == pytest.approx(right / 10)
    assert results[f"eval_{accuracy}"] == pytest.approx(2 * right / 17)
    scoring = {"model": tmp_path / "run/model", "eval_only": True, "output_dir": tmp_path / "part"}
    if name == "classify":
        part = tasks.run(name, values | scoring, eval_data=sets, final_eval_limit=6)
        assert 0 < part["eval_holes_accuracy"] == pytest.approx(part["eval_clean_accuracy"] * 7 / 10)


def train_and_score(values):
    trained = tasks.run("classify", values)
    scoring = {"model": values["output_dir"] / "model", "output_dir": values["output_dir"].with_suffix(".scored")}
    return trained, tasks.run("classify", values | scoring, eval_only=True, data=values["eval_data"], eval_data=[])


@pytest.mark.slow
def test_two_processes_select_leave_out_and_score_the_same_rows_as_one_does_on_clean_files(tmp_path):
    clean = tasks.workplace("classify", tmp_path) | {"steps": 3}
    train, scored = tasks.records("classify", 17), tasks.records("classify", 7, seed=1)
    unwanted = [row | {"fold": 2} for row in tasks.records("classify", 5, seed=2)]
    noisy = clean | {"where": ["fold=1"], "output_dir": tmp_path / "two"}
    for flag, rows in (("data", train + scored[:4]), ("eval_data", scored)):
        noisy[flag] = tasks.write_jsonl(tmp_path / f"{flag}.jsonl", [row | {"fold": 1} for row in rows] + unwanted)
    expected = train_and_score(clean)[0]["eval_loss"]
    for results in launch(2, train_and_score, noisy)[0]:
        assert results["eval_loss"] == pytest.approx(expected, abs=1e-5)


def test_fine_tuning_leaves_out_the_lines_of_a_text_file_that_are_scored(tmp_path, monkeypatch):
    lines = [f"this is line number {number} of the file, which is long enough\n" for number in range(12)]
    files = {"a.txt": lines[:6], "b.md": lines[6:], "all.txt": lines[4:5], "scored.txt": lines[3:8]}
    for name, own in files.items():
        (tmp_path / name).write_text("".join(own))
    *data, scored = (tmp_path / name for name in files)
    settings = tk.ReplySettings(data=data, eval_data=scored, max_length=1024)
    tokenizer = tasks.chat_tokenizer()
    for _ in range(2):  # The second time, the cache is full and no text may be read.
        train, _ = tk.load_examples(tk.ReplyEncoder(tokenizer, settings))
        texts = [tokenizer.decode(example["input_ids"], skip_special_tokens=True) for example in train]
        assert texts == ["".join(lines[:3]), "".join(lines[8:])]
        monkeypatch.setattr("toolkit.data.readers.read_documents", None)


def test_two_equal_sources_of_a_stream_are_refused():
    with pytest.raises(tk.ToolkitError, match="are the same"):
        as_stream([TEXTS, TEXTS], ["other"], weights=[1, 3])
