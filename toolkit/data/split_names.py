"""The split that the name of a file, a folder or a sheet tells."""

import re

SPLIT_WORDS = {"train": "train|training", "validation": "validation|valid|val|dev|devel|eval", "test": "test|testing"}


def split_of(name: str) -> str | None:
    """Returns None if the name tells no split, or several, as `train_dev.csv` does."""
    found = [split for split, words in SPLIT_WORDS.items() if re.search(rf"\b({words})(set|data)?\b", _words(name))]
    return found[0] if len(found) == 1 else None


def without_split(name: str) -> str:
    """The name's other words: "wiki txt" for both `wiki.train.txt` and `wiki_test_2.txt`."""
    return " ".join(word for word in _words(name).split() if not split_of(word))


def _words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[^A-Za-z]+", " ", name).lower()
