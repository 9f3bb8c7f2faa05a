import os
import random
from collections import Counter

import pytest

import toolkit as tk
from tests.support.text import prose
from toolkit.data import pipeline, readers


def contents(corpus):
    return [document.content for document in corpus.read(Counter())]


def split(texts):
    train, scored = tk.load_corpora(tk.RecipeSettings(data=[{"text": text} for text in texts], ignore_columns=["*"]))
    return [contents(train), contents(scored[""])]


def size(texts):
    return sum(map(len, texts))


def many(count, seed=0):
    draw = random.Random(seed)
    return [prose(draw.randint(3, 40), seed * 1000 + number) for number in range(count)]


@pytest.mark.parametrize("seed", [0, 3, 7])
def test_the_two_parts_are_disjoint_complete_and_about_a_twentieth(seed):
    texts = many(60 + 50 * seed, seed)
    train, held = split(texts)
    assert Counter(train) + Counter(held) == Counter(texts)
    assert not set(train) & set(held)
    assert 0.05 <= size(held) / size(texts) <= 0.1


def test_the_order_of_the_documents_does_not_change_the_split():
    texts = many(200)
    assert sorted(split(texts)[1]) == sorted(split(texts[::-1])[1])


def test_duplicates_fall_on_one_side():
    texts = many(100) * 3
    train, held = split(texts)
    assert set(Counter(held).values()) == {3}
    assert not set(train) & set(held)


def test_stored_runs_keep_their_held_out_documents():
    """A change here has every stopped run refused, since its training data would differ."""
    assert split([f"document {number:03}" for number in range(60)])[1] == [
        "document 011",
        "document 036",
        "document 047",
    ]


def test_the_held_out_part_stops_growing_with_the_corpus(monkeypatch):
    monkeypatch.setattr(pipeline, "MOST_CHARACTERS", 1000)
    assert 1000 <= size(split(many(900))[1]) <= 2000


@pytest.mark.parametrize("document", [prose(500), list(range(1000))], ids=["text", "ids"])
def test_a_lone_document_gives_its_last_twentieth(document):
    edge = len(document) - round(len(document) / 20)
    assert split([document]) == [[document[:edge]], [document[edge:]]]


def test_small_documents_beside_a_huge_one_are_trained_on_whole():
    huge = "abcdefghij" * 1000
    assert split(["a", huge, "yes", "no"]) == [["a", huge[:-500], "yes", "no"], [huge[-500:]]]


def test_a_tiny_corpus_loses_nothing_or_is_refused():
    draw, refused = random.Random(0), 0
    for _ in range(60):
        texts = ["".join(draw.choices("abcdefgh", k=draw.choice([1, 2, 3, 9, 50]))) for _ in range(draw.randint(1, 6))]
        try:
            train, held = split(texts)
        except tk.ToolkitError as error:
            assert "--eval-data" in str(error)
            assert max(map(len, texts)) < 30
            refused += 1
        else:
            assert train and held
            assert Counter("".join(train + held)) == Counter("".join(texts))
    assert 0 < refused < 60


def load(tmp_path, **flags):
    return tk.load_corpora(tk.RecipeSettings(cache_dir=tmp_path / "cache", **flags))


def write(folder, **texts):
    folder.mkdir(exist_ok=True)
    for name, text in texts.items():
        (folder / f"{name}.txt").write_text(text, encoding="utf-8")
    return folder


def test_one_huge_file_is_split_by_its_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "LONGEST_DOCUMENT", 500)
    lines = [f"{text}\n" for text in many(300)]
    train, scored = load(tmp_path, data=write(tmp_path / "data", all="".join(lines)))
    trained, held = ("".join(contents(part)).splitlines(keepends=True) for part in (train, scored[""]))
    assert Counter(trained + held) == Counter(lines)
    assert 0.05 <= size(held) / size(lines) <= 0.1


def test_the_seed_does_not_change_the_split(tmp_path):
    data = write(tmp_path / "data", **{f"n{number}": text for number, text in enumerate(many(80))})
    first, second = (contents(load(tmp_path, data=data, seed=seed)[1][""]) for seed in (0, 1))
    assert first == second != []


def test_evaluation_files_are_left_out_of_training(tmp_path):
    data = write(tmp_path / "data", a="first", b="second")
    train, scored = load(tmp_path, data=data, eval_data=data / ".." / "data" / "b.txt")
    assert (contents(train), contents(scored[""])) == (["first"], ["second"])


def test_several_evaluation_sets_get_distinct_names(tmp_path):
    one, two = write(tmp_path / "one", dev="a", dev2="c", train="t"), write(tmp_path / "two", dev="b")
    _, scored = load(tmp_path, data=one / "train.txt", eval_data=[one / "dev.txt", two / "dev.txt", one / "dev2.txt"])
    assert [contents(corpus) for corpus in scored.values()] == [["a"], ["b"], ["c"]]
    assert list(load(tmp_path, data=one / "train.txt", eval_data=[one / "dev.txt", two])[1]) == ["dev", "two"]


def test_a_corpus_is_known_by_its_content_not_its_path_or_date(tmp_path):
    first, second = write(tmp_path / "first", a="same text" * 9), write(tmp_path / "second", b="same text" * 9)
    os.utime(second / "b.txt", (0, 0))
    key = load(tmp_path, data=first)[0].key
    assert load(tmp_path, data=second)[0].key == key
    assert load(tmp_path, data=second, encoding="cp1251")[0].key != key
    assert load(tmp_path, data=second, text_column="title")[0].key != key
    assert load(tmp_path, data=write(second, b="same teXt" * 9))[0].key != key


def test_an_empty_corpus_is_refused(tmp_path):
    with pytest.raises(tk.ToolkitError, match="holds no text"):
        load(tmp_path, data=write(tmp_path / "data", a=" \n"))


def test_the_default_corpus_is_the_standard_library_without_tests_or_packages(tmp_path):
    train, _ = load(tmp_path, eval_only=True)
    places = [document.where for document in train.read(Counter())]
    inside = [os.path.relpath(place, os.path.dirname(os.__file__)).split(os.sep) for place in places]
    assert len(places) > 300
    assert not [parts for parts in inside if {"..", "test", "site-packages"} & set(parts)]
