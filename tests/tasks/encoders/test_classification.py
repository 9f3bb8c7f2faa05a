import datasets
import pandas as pd
import pytest

import toolkit as tk
from tests.support import tasks
from tests.support.tasks import INPUTS
from tests.support.text import BOS, EOS


def encode(data, known=None, **changes):
    return tasks.encode(tk.ClassificationEncoder, tasks.tokenizer("<s> $A </s>"), data, known, **changes)


def with_labels(*labels):
    return [{"text": f"text {number}", "label": label} for number, label in enumerate(labels)]


def written(path, text, encoding="utf-8"):
    path.write_bytes(text.encode(encoding))
    return path


@pytest.mark.parametrize(
    ("labels", "task", "names", "encoded"),
    [
        (["b", " an ", "An", "an"], "single_label", ["an", "b"], [1, 0, 0, 0]),
        ([10, 2, "2.0", 10.0], "single_label", ["2", "10"], [1, 0, 0, 1]),
        (["007", "7", "none"], "single_label", ["007", "7", "none"], [0, 1, 2]),
        ([True, "FALSE", "true", False, False], "single_label", ["False", "True"], [1, 0, 1, 0, 0]),
        (["a|b", "a", "b", "(no genre)"], "multi_label", ["(no genre)", "a", "b"], [[1, 2], [1], [2], [0]]),
        ([["a, b", "c"], ["a/c"]], "multi_label", ["a, b", "a/c", "c"], [[0, 2], [1]]),
        ([-1, 0, 1], "single_label", ["-1", "0", "1"], [0, 1, 2]),
        (["{'b', 'a'}", "{'a'}"], "multi_label", ["a", "b"], [[0, 1], [0]]),
        (["0,1,1", "1,0,0"], "multi_label", ["0", "1", "2"], [[1, 2], [0]]),
        (["3,5", "4", "-1e-1"], "regression", ["score"], [3.5, 4.0, -0.1]),
        (range(0, 300, 10), "regression", ["score"], list(range(0, 300, 10))),
        ([["b", "a"], [], ["b"]], "multi_label", ["a", "b"], [[0, 1], [], [1]]),
        (["['b', 'a']", '["a"]', "['a' 'b']"], "multi_label", ["a", "b"], [[0, 1], [0], [0, 1]]),
        (["b | a", "", "b", "a"], "multi_label", ["a", "b"], [[0, 1], [], [1], [0]]),
        ([[1, 0], [0, 1], [0, 0]], "multi_label", ["0", "1"], [[0], [1], []]),
        (["27", "8,20", "1,8,27"], "multi_label", ["1", "8", "20", "27"], [[3], [1, 2], [0, 1, 3]]),
        ([["b"], ["a"]], "single_label", ["a", "b"], [1, 0]),
        (["né x", "ne\u0301\u00a0 x\u200b", "y"], "single_label", ["né x", "y"], [0, 0, 1]),
        (["3,800", "5,000", "\u22120,500"], "regression", ["score"], [3.8, 5.0, -0.5]),
        ([[0, 1, 1], [1, 0, 0]], "multi_label", ["0", "1", "2"], [[1, 2], [0]]),
    ],
)
def test_the_task_and_its_labels_are_detected(labels, task, names, encoded):
    encoder, found = encode(with_labels(*labels))
    assert (encoder.task, encoder.labels, [example["label"] for example in found]) == (task, names, encoded)


@pytest.mark.parametrize(
    "names",
    [
        ["World", "Sports", "Business", "Sci/Tech"],
        ["very bad", "bad", "good", "very good", "not bad"],
        ["card_arrival", "card_linking", "lost_or_stolen_card", "activate_my_card", "Refund_not_showing_up", "why?"],
        ["C", "C++", "C#", "R&B", "Home & Garden", "Children's", "Cancer (lung)", "A+ grade", "comp.sys.mac", "(A)"],
        ["0-10", "10-20", "20-30", "30+", "<=50K", ">50K", "toxic", "non-toxic", "__label__a", "नमस्ते", "T-shirt/top"],
    ],
)
def test_ordinary_class_names_need_no_flag(names):
    encoder, _ = encode(with_labels(*names * 3))
    assert (encoder.task, set(encoder.labels)) == ("single_label", set(names))


def test_letters_that_differ_in_case_are_merged_once_the_classes_are_listed():
    assert [example["label"] for example in encode(with_labels(*"aAb"), label_names=["A", "B"])[1]] == [0, 0, 1]


def test_a_query_and_its_passage_are_a_pair():
    _, found = encode([{"query": "q", "passage": f"passage {label}", "label": label} for label in (0, 1)])
    assert [(example["text"], example["text_pair"]) for example in found] == [("q", "passage 0"), ("q", "passage 1")]


def test_a_regression_refuses_label_names():
    with pytest.raises(tk.ToolkitError, match="--label-names"):
        encode(with_labels(0.5, 1.5), label_names=["low", "high"])


@pytest.mark.parametrize("separator", [*"#+/&-_:. ~^@*\\\n\t•、\uff0c", " and ", " or ", " / ", "::", " > ", "__"])
def test_labels_joined_by_any_mark_are_refused_until_a_flag_decides(separator):
    rows = with_labels("ab", "cd", "ef", f"ab{separator}cd", "ab")
    with pytest.raises(tk.ToolkitError, match=r"--label-separator .* --task single_label"):
        encode(rows)
    with pytest.raises(tk.ToolkitError, match="--label-separator"):
        encode(rows, task="multi_label")
    assert [e["label"] for e in encode(rows, label_separator=separator)[1]] == [[0], [1], [2], [0, 1], [0]]
    assert len(encode(rows, task="single_label")[0].labels) == 4


@pytest.mark.parametrize("cell", ["[a, b]", "('a', 'b')", "{a,b}", "<a,b>", 'c("a", "b")'])
def test_labels_in_any_brackets_are_refused_until_the_separator_is_given(cell):
    rows = with_labels(cell, cell.replace("b", "d"), "b")
    with pytest.raises(tk.ToolkitError, match="--label-separator"):
        encode(rows)
    encoder, found = encode(rows, label_separator=",")
    assert (encoder.labels, [example["label"] for example in found]) == (["a", "b", "d"], [[0, 1], [0, 2], [1]])


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["Arts, Crafts", "Home, Garden"], "--task single_label"),
        (["a#b", "c#d"], "--label-separator"),
        (["0", "0 4", "1 4"], "--label-separator"),
        (["a", "A", "b"], "differ only in case"),
        (["a b", "b c", "a c"], "--label-separator"),
        (["[a][b]", "[c]"], "--label-separator"),
        (["[a b]", "[c]"], "--label-separator"),
        (["a|b", "a", "b", "a;c"], "--label-separator"),
        (["['a', 'b']", "(a, c)"], "--label-separator"),
        ([["a#b"], ["c"]], "--label-separator"),
        ([{"choices": ["a"]}, {"choices": ["b"]}], "flat list"),
        ([[{"name": "a"}], [{"name": "b"}]], "flat list"),
        (["[['a'], ['b']]", "[['a']]"], "flat list"),
        ([["a", "a", "b"], ["b"]], "one vote from each annotator"),
        (["3,5", "4"], "--decimal-mark comma"),
        (["0,05", "1.5"], "both decimal points and decimal commas"),
        ([*range(18, 60)] * 3, "--task regression or --task single_label"),
        (["a", "b", "#N/A", "nan"], "--drop-labels '#N/A' nan"),
        ([0, 1, 2, -1], "--drop-labels -1"),
        ([0, 1] * 5 + [-1], "--drop-labels -1"),
        ([0, 1, *[-1] * 5], "--drop-labels -1"),
        ([1.5, 20.25, -999], "--drop-labels -999"),
    ],
)
def test_labels_that_could_be_misread_are_refused(labels, message):
    with pytest.raises(tk.ToolkitError, match=message):
        encode(with_labels(*labels))


def test_ids_with_commas_and_votes_are_not_guessed():
    file = INPUTS / "comma-joined-class-ids.csv"
    with pytest.raises(tk.ToolkitError, match="--label-separator ,"):
        encode(file)
    assert [e["label"] for e in encode(file, label_separator=",")[1]][:4] == [[0], [1, 2], [3], [0, 3]]
    assert [e["label"] for e in encode(with_labels("1,0", "2"), label_separator=",")[1]] == [[0, 1], [2]]
    for task in (None, "single_label", "multi_label"):
        with pytest.raises(tk.ToolkitError, match="one vote from each annotator"):
            encode(
                INPUTS / "annotation-responses.parquet", label_column="label.responses", task=task, ignore_columns="*"
            )


def test_flags_override_detection():
    assert encode(with_labels(1, 2, 3), task="regression")[1][2]["label"] == 3.0
    assert encode(with_labels(0.5, 1.5), task="single_label")[0].labels == ["0.5", "1.5"]
    assert encode(with_labels("3,5", "4"), decimal_mark="comma")[1][0]["label"] == 3.5
    assert encode(with_labels("EU", "NA", "#N/A"), keep_labels="NA", drop_labels="#N/A")[0].labels == ["EU", "NA"]
    assert encode(with_labels("a, b", "a, c", "b"), label_names=["b", "a, b", "a, c"])[0].task == "single_label"
    rows = [{"post": "x", "rude": 1, "spam": "0"}, {"post": "y", "rude": True, "spam": 1}]
    assert [example["label"] for example in encode(rows, label_column="rude,spam")[1]] == [[0], [0, 1]]


def test_a_pair_is_tokenised_as_one_and_cut_to_length(capsys):
    rows = [{"Premise": "ab", "Hypothesis": "c" * n, "label": n} for n in (1, 20)]
    short, long = encode(rows, max_length=8)[1]
    assert short["input_ids"] == [BOS, *b"ab", EOS, *b"c", EOS]
    assert long["input_ids"] == [BOS, *b"ab", EOS, *b"ccc", EOS]
    assert "cut to --max-length 8: 1" in capsys.readouterr().err


def test_files_as_people_save_them_give_the_clean_files_examples(tmp_path):
    clean = 'text,label\nNA,3.5\n"café; ""two""\nlines",4\nnull,-1.25\n007,0\n'
    excel = (
        'Scores in May;\r\n\r\n Text ; LABEL \r\nNA;3,5\r\n"café; ""two""\nlines"; 4 \r\n;\r\nnull;-1,25\r\n007;0\r\n'
    )
    expected = encode(written(tmp_path / "clean.csv", clean))[1]
    assert [example["text"] for example in expected] == ["NA", 'café; "two"\nlines', "null", "007"]
    frame = pd.DataFrame([{"text": e["text"], "label": e["label"]} for e in expected])
    frame.to_excel(tmp_path / "a.xlsx", startrow=2)
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_csv(tmp_path / "a.txt", sep="\t", decimal=",", encoding="utf-16")
    frame.to_json(tmp_path / "a.json.gz", orient="records", lines=True)
    saved = [written(tmp_path / f"{name}.csv", excel, name) for name in ("utf-8-sig", "cp1252", "utf-16")]
    for data in (frame, *saved, *tmp_path.glob("a.*")):
        assert encode(data)[1] == expected, data


def test_labels_are_matched_to_the_models_by_name_in_every_split():
    encoder, (train, valid) = encode(
        with_labels(*"abc"), ["C", "B", "A"], eval_data=with_labels(*"ca"), allow_overlap=True
    )
    assert encoder.labels == ["C", "B", "A"]
    assert [[example["label"] for example in part] for part in (train, valid)] == [[2, 1, 0], [0, 2]]
    with pytest.raises(tk.ToolkitError, match="--label-names NO YES"):
        encode(with_labels(1, 0), ["NO", "YES"])
    assert [e["label"] for e in encode(with_labels(1, 0), ["NO", "YES"], label_names="yes,no")[1]] == [0, 1]
    assert encode(with_labels("b", "z"), ["C", "B", "A"])[0].labels == ["b", "z"]


@pytest.mark.parametrize(
    ("train", "valid", "message"),
    [
        ("a,yes\nb,\nc,no\n", "d,no\n", "train.csv, line 3: the label is missing"),
        ('a,yes\n"b\nb",no\nc,no,x\n', "d,no\n", "train.csv, line 5: 3 fields"),
        ("a,yes\nb,no\n", "c,no\n\nd,yess\n", "valid.csv, line 4: the model has no label 'yess'"),
        ("".join(f"a,{n}.5\n" for n in range(20)) + "b,n/a\n", "d,1\n", "train.csv, line 22: the label 'n/a' is not"),
        ("a,1.5\nb,2\nc,n/a\nd,2\n", "d,1\n", "train.csv, line 4: the label 'n/a' is not a number"),
        ('a,900\nb,"1,270"\n', "d,1\n", "'1,270', in which the comma could"),
        ("".join(f"a,{n}%\n" for n in range(30)), "d,1%\n", "The column 'label' has 30 distinct values"),
        ('a,"[0.1, 0.9]"\n', "d,1\n", "lists of numbers such as 0.1"),
        ("a,yes\nb,yes\n", "d,yes\n", "two labels or more"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(train, valid, message, tmp_path):
    files = [written(tmp_path / f"{n}.csv", "text,label\n" + rows) for n, rows in (("train", train), ("valid", valid))]
    with pytest.raises(tk.ToolkitError, match=message):
        encode(files[0], eval_data=files[1])


@pytest.mark.parametrize(
    ("columns", "changes", "message"),
    [
        (["foo", "bar"], {}, "cannot tell which column is the text. The columns are 'foo', 'bar'. .* --text-column"),
        (["text", "foo", "bar"], {}, "cannot tell which column is the label.* --label-column"),
        (["body", "review", "label"], {}, "'body' and 'review' could each be the one meant"),
        (["text", "label"], {"label_column": "class"}, "there is no column 'class'"),
    ],
)
def test_unclear_columns_are_listed(columns, changes, message):
    with pytest.raises(tk.ToolkitError, match=message):
        encode([dict.fromkeys(columns, "x")], **changes)


def test_declared_classes_keep_their_ids(tmp_path):
    features = datasets.Features(
        {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["z", "b", "a"])}
    )
    data = datasets.Dataset.from_list(with_labels(2, 0), features)
    data.to_parquet(tmp_path / "a.parquet")
    named = encode(with_labels(2, 0), label_names=["z,b,a"])
    for encoder, found in (encode(data), encode(tmp_path / "a.parquet"), named):
        assert (encoder.labels, [example["label"] for example in found]) == (["z", "b", "a"], [2, 0])
    assert [e["label"] for e in encode(with_labels(2, 0), ["a", "z", "b"], label_names=["z", "b", "a"])[1]] == [0, 1]


def test_pairs_are_not_scored_on_single_texts():
    pairs = [{"sentence1": "a", "sentence2": "b", "label": n} for n in (0, 1)]
    assert encode(pairs, text_column="sentence1")[1][0]["text_pair"] == "b"
    with pytest.raises(tk.ToolkitError, match="some of the data has pairs"):
        encode(pairs, eval_data=with_labels(0))


def test_a_label_that_cannot_be_dropped_from_among_others_is_refused():
    with pytest.raises(tk.ToolkitError, match="cannot drop 'spam'"):
        encode(with_labels(["spam", "bill"], ["bill"], ["post"]), drop_labels="spam")
