"""Text with marked stretches to train on, and its tokens."""

from collections.abc import Mapping, Sequence
from itertools import groupby, pairwise
from os.path import commonprefix
from typing import Any, NamedTuple

from toolkit.data.encoder import decode, special_edges
from toolkit.data.long_texts import enough_of
from toolkit.data.padding import IGNORED


class Passage(NamedTuple):
    text: str  # with its special tokens spelled out
    replies: list[tuple[int, int]]  # the characters of each reply and its end-of-turn token


def joined(start: str, prompt: str, completion: str, end: str) -> Passage:
    """Join a prompt and its completion between `start` and `end`, neither of which is repeated if the text has it."""
    start = "" if (prompt + completion).startswith(start) else start
    text = start + prompt + completion.removesuffix(end) + end
    return Passage(text, [(len(start + prompt), len(text))])


def token_ids(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    return tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]


def tokenize_passage(tokenizer: Any, passage: Passage, max_length: int, implied: str = "") -> dict[str, list[int]]:
    """`input_ids` up to the last reply's end, or well past `max_length`; and `labels`, -100 outside the replies.

    Where a token would span a prompt's end, the two sides are tokenised apart, as they are when the model generates.
    If that would alter the text, the spanning token is trained on. `implied` is a BOS at the start that the tokenizer
    is to add by itself, since SentencePiece tokenises what follows a spelled-out one differently.
    """
    own = special_edges(tokenizer)[0] if implied else []
    text = enough_of(passage.text[len(implied) :], tokenizer, max_length, side="right")
    edges = [min(max(0, at - len(implied)), len(text)) for reply in passage.replies for at in reply]
    heads = token_ids(tokenizer, [text[:edge] for edge in edges])
    ids = heads[-1]
    places = [len(commonprefix([head, ids])) for head in heads]
    if places != [len(head) for head in heads]:
        pieces = token_ids(tokenizer, [text[start:end] for start, end in pairwise([0, *edges])])
        apart = [token for piece in pieces for token in piece]
        if decode(tokenizer, apart) == decode(tokenizer, ids):
            ids = apart
            places = [sum(map(len, pieces[: count + 1])) for count in range(len(pieces))]
    labels = [IGNORED] * len(ids)
    for start, end in zip(places[::2], places[1::2], strict=True):
        labels[start:end] = ids[start:end]
    return {"input_ids": own + ids, "labels": [IGNORED] * len(own) + labels}


def truncated(row: Mapping[str, list[int]], max_length: int) -> dict[str, list[int]] | None:
    """The row up to its last target within `max_length`; None if it has none. A first token is never a target."""
    targets = [place for place, label in enumerate(row["labels"][:max_length]) if label != IGNORED and place]
    return {name: values[: targets[-1] + 1] for name, values in row.items()} if targets else None


def marked(tokenizer: Any, ids: Sequence[int], labels: Sequence[int]) -> str:
    runs = groupby(range(len(ids)), key=lambda place: place > 0 and labels[place] != IGNORED)
    texts = ((trained, decode(tokenizer, [ids[place] for place in places])) for trained, places in runs)
    return "".join(f"⟦{text}⟧" if trained else text for trained, text in texts)
