import random

import pytest
import torch
import transformers

import toolkit as tk
from tests.support import tasks
from tests.support.text import BOS, EOS


def encode(data, tokenizer=None, **changes):
    return tasks.encode(tk.TaggingEncoder, tokenizer or tasks.tokenizer("<s> $A </s>"), data, **changes)[1]


@pytest.mark.parametrize("seed", range(5))
def test_each_word_is_scored_once_at_its_first_piece_in_a_window_that_fits(seed):
    draw = random.Random(seed)
    max_length = draw.randint(8, 40)
    rows = [[chr(draw.randrange(97, 123)) * draw.randint(1, 5) for _ in range(draw.randint(2, 40))] for _ in range(20)]
    found = encode(
        [{"tokens": words, "tags": ["O", *["B-X"] * (len(words) - 1)]} for words in rows], max_length=max_length
    )
    for words, example in zip(rows, found, strict=True):
        read = []
        for window in example["windows"]:
            ids = window["input_ids"]
            assert (ids[0], ids[-1]) == (BOS, EOS)
            assert len(ids) <= max_length
            read += [bytes(ids[place:-1]).decode().split()[0] for place in window["places"]]
            assert all(
                ids[place] == 32 or place == 1 for place in window["places"]
            )  # here a word begins with its space
        assert read == words


def test_a_window_gives_its_first_word_some_of_what_came_before():
    (example,) = encode([{"tokens": list("abcdefghijklmnop"), "tags": ["O", "B-X"] * 8}], max_length=18)
    assert [window["places"][0] for window in example["windows"]] == [1, 5, 5, 5][: len(example["windows"])]
    assert len(example["windows"]) > 1


def test_words_with_no_tokens_or_too_many_are_still_scored():
    tokenizer = transformers.BertTokenizer(
        {name: n for n, name in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "##a"])}
    )
    (example,) = encode([{"tokens": ["a", "\u200b", "a" * 9], "tags": ["O", "B-X", "O"]}], tokenizer, max_length=6)
    assert [[w["input_ids"][place] for place in w["places"]] for w in example["windows"]] == [[5], [1], [5]]


def test_conll_lists_and_spaced_text_give_the_same_examples(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"\xef\xbb\xbfAda NN B-PER\r\nran VB O\r\n \t\r\nNA NN o\r\n")
    (tmp_path / "a.csv").write_text("Words,NER Tags\nAda ran,B-PER O\nNA,O\n")
    expected = encode([{"tokens": ["Ada", "ran"], "tags": ["B-PER", "O"]}, {"tokens": ["NA"], "tags": ["O"]}])
    assert encode(tmp_path / "a.txt") == encode(tmp_path / "a.csv") == expected
    assert [example["tags"] for example in encode(tmp_path / "a.txt", label_column="2")] == [[0, 1], [0]]


def test_a_tag_beyond_the_listed_ones_is_named_by_its_own_line(tmp_path):
    (tmp_path / "train.conll").write_text("a\tO\nb\tB-X\n")
    (tmp_path / "dev.conll").write_text("a\tO\n\nb\tO\nc\tB-Y\n")
    with pytest.raises(tk.ToolkitError, match=r"dev\.conll, line 4: the model has no label 'B-Y'"):
        encode(tmp_path / "train.conll", eval_data=tmp_path / "dev.conll", label_names=["O", "B-X"])
    with pytest.raises(tk.ToolkitError, match="2 words, but 1 tags"):
        encode([{"tokens": ["a", "b"], "tags": ["O"]}])


def test_spans_over_a_list_of_words_are_refused():
    with pytest.raises(tk.ToolkitError, match="the spans count characters"):
        encode([{"tokens": ["Ada"], "label": [[0, 1, "PER"]]}])


def tagged(*sentences):
    return [{"tokens": ["w"] * len(tags.split()), "tags": tags.split()} for tags in sentences]


@pytest.mark.parametrize(
    ("tags", "outside", "expected"),
    [
        ("B-PER I-PER OUT", "OUT", "B-PER I-PER O"),
        ("B-PER 0 0", "0", "B-PER O O"),
        ("PER-B PER-I X", "X", "PER-B PER-I O"),
        ("B-PER B-Rest I-Rest B-Rest", "Rest", "B-PER O O O"),
        ("PER LOC None", "None", "PER LOC O"),
        ("PER zz zz zz", "zz", "PER O O O"),
        ("B I X", "X", "B I O"),
        ("B-PER O 0", "0", "B-PER O O"),
        ("B-NP I-NP B-VP", "O", "B-NP I-NP B-VP"),
    ],
)
def test_span_tags_need_a_named_outside_tag(tags, outside, expected):
    with pytest.raises(tk.ToolkitError, match="--outside-tag"):
        encode(tagged(tags))
    encoder, (example,) = tasks.encode(tk.TaggingEncoder, tasks.tokenizer(), tagged(tags), outside_tag=outside)
    assert [encoder.labels[number] for number in example["tags"]] == expected.split()


def test_parts_of_speech_have_no_outside_tag():
    assert encode(tagged("DT NN VB -LRB- NN . X I"))[0]["tags"] == [2, 4, 5, 0, 4, 1, 6, 3]


def test_an_outside_tag_that_is_misspelt_or_only_in_the_evaluation_data_is_refused():
    with pytest.raises(tk.ToolkitError, match="names none of the tags"):
        encode(tagged("B-PER OUT"), outside_tag="OTU")
    with pytest.raises(tk.ToolkitError, match="--outside-tag OUT"):
        encode(tagged("B-PER O"), eval_data=tagged("B-PER OUT OUT"))


def test_a_model_whose_outside_tag_has_another_name_keeps_its_head(tmp_path):
    base = tasks.encoder(transformers.DistilBertForTokenClassification, id2label={0: "OUT", 1: "B-X"})
    values = {"model": tasks.save_model("tag", tmp_path / "base", base), "output_dir": tmp_path / "run"}
    values |= {"data": tagged("OUT B-X"), "eval_data": tagged("B-X OUT OUT"), "learning_rate": 0, "precision": "fp32"}
    assert tasks.run("tag", values, outside_tag="OUT")["per_class"].keys() == {"X"}
    exported = tasks.load("tag", tmp_path / "run/model")
    assert exported.config.id2label == {0: "O", 1: "B-X"}
    assert torch.equal(exported.classifier.weight, base.classifier.weight)
