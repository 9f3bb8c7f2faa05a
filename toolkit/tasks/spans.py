"""Spans: how tags mark them, how annotation tools export them by character, and from one form to the other."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import regex

from toolkit.data.columns import Row, as_structure
from toolkit.data.examples import Tell
from toolkit.tasks.labels import label_text

PREFIXED = re.compile(r"(?P<place>[BIESLUM])[-_](?P<type>.+)", re.IGNORECASE)
SUFFIXED = re.compile(r"(?P<type>.+)[-_](?P<place>[BIESLUM])", re.IGNORECASE)
OUTSIDE = re.compile(r"0|_|-|out(side)?|others?|none|n/?a|no(t|n)?[-_ ]?(ent(ity)?|tag|ne)", re.IGNORECASE)
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
WORD = regex.compile(rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{UNSPACED}]]+|(?!\s)\X", regex.V1)
CHARACTERS_PER_CALL = 500_000  # bounds the tokenizer's memory

Bounds = list[list[int]]  # each word's start and end in its text


class Span(NamedTuple):
    start: int
    end: int
    label: str


def scheme_of(tags: Iterable[str]) -> re.Pattern[str]:
    """Return the pattern of `B-PER`, or of `PER-B` if most tags are written that way."""
    spans = {tag for tag in tags if tag.upper() != "O"}
    prefixed, suffixed = (sum(bool(scheme.fullmatch(tag)) for tag in spans) for scheme in (PREFIXED, SUFFIXED))
    return SUFFIXED if suffixed > max(prefixed, len(spans) / 2) else PREFIXED


def marks_spans(tags: list[str]) -> bool:
    """Tags with no outside and no beginning or inside, such as parts of speech, mark single words."""
    has_prefixes = any(re.fullmatch(r"O|[BI][-_].+", tag, re.IGNORECASE) for tag in tags)
    return has_prefixes or ("B" in tags and not {"I", "E"}.isdisjoint(tags)) or scheme_of(tags) is SUFFIXED


def as_iobes(tag: str, scheme: re.Pattern[str]) -> str:
    """BILOU's letters become IOBES's. A tag with no place, as in IO tagging, continues its neighbour's span."""
    if tag.upper() == "O":
        return "O"
    found = scheme.fullmatch(tag)
    if found:
        return found["place"].upper().translate(str.maketrans("LUM", "ESI")) + "-" + found["type"]
    return tag.upper() + "-span" if tag.upper() in ("B", "I") else f"I-{tag}"


def tag_names(example: Mapping[str, Any], labels: Sequence[str]) -> list[str]:
    """Return an example's true tags. Each negative id stands for the next of its `unknown` tags."""
    unknown = iter(example.get("unknown", []))
    return [labels[number] if number >= 0 else next(unknown) for number in example["tags"]]


def unclear_outside(tags: Collection[str], counts: Mapping[str, int]) -> list[str]:
    """Return the tags that may stand for no span although they are not O. They would be scored as entities."""
    others = [tag for tag in tags if tag.upper() != "O"]
    has_outside = len(others) < len(tags)
    scheme = scheme_of(others)
    bare = [tag for tag in others if not scheme.fullmatch(tag) and tag.upper() not in {*"BIESLUM"}]
    if marks_spans(others) and len(bare) < len(others):
        return bare or ([] if has_outside else [max(others, key=lambda tag: counts.get(tag, 0))])
    if has_outside or all(map(str.isdigit, tags)):
        return []
    return [tag for tag in tags if OUTSIDE.fullmatch(tag) or counts.get(tag, 0) > 2 / 3 * sum(counts.values())]


def text_of(row: Row) -> str | None:
    """Return the running text, or None for a list of words. Label Studio keeps it inside `data`."""
    cell = row.get("words")
    if isinstance(cell, Mapping):
        texts = [value for value in cell.values() if isinstance(value, str)]
        if "text" not in cell and len(texts) != 1:
            raise row.error(f"cannot tell which of {list(cell)[:8]} is the text. Export as JSON-MIN.")
        return str(cell["text"]) if "text" in cell else texts[0]
    return None if isinstance(as_structure(cell), list | tuple) else row.text("words")


def has_spans(row: Row) -> bool:
    cell = as_structure(row.get("tags"))
    return isinstance(cell, list | tuple) and any(isinstance(item, list | tuple | Mapping) for item in cell)


def spans_of(row: Row, text: str, tell: Tell) -> list[Span] | None:
    """Return the row's spans, or None for a text that was not annotated."""
    items = as_structure(row.get("tags")) or []
    if "_input_hash" in row.record.values and row.get("answer") in ("reject", "ignore"):  # Prodigy's
        tell("records dropped because they were rejected or ignored in annotation")
        return None
    if isinstance(row.get("words"), Mapping):  # Label Studio's
        done = [item for item in items if isinstance(item, Mapping) and not item.get("was_cancelled")]
        if not done:
            tell("records dropped because they have not been annotated")
            return None
        if len(done) > 1:
            tell("records with several annotations, of which the last is taken")
        values = (result.get("value") or {} for result in done[-1].get("result", []))
        items = [value for value in values if "start" in value]
    if not isinstance(items, list | tuple):
        raise row.error(f"other records have spans, but this has {str(items)[:60]!r}. Give all one form.")
    return [_span(row, text, item, tell) for item in items]


def _span(row: Row, text: str, item: Any, tell: Tell) -> Span:
    quoted = None
    parts = item
    if isinstance(item, Mapping):
        names = ("start", "start_offset", "begin"), ("end", "end_offset"), ("label", "labels", "type", "tag", "entity")
        parts = [next((item[name] for name in group if item.get(name) is not None), None) for group in names]
        quoted = item.get("text")
    start, end, label, *_ = [*parts, None, None, None] if isinstance(parts, list | tuple) else [None] * 3
    label = label[0] if isinstance(label, list) and len(label) == 1 else label
    if type(start) is not int or type(end) is not int or not isinstance(label, str | int) or not label_text(label):
        raise row.error(f"a span must have a start, an end and one label, but is {str(item)[:80]}. Fix the row.")
    if isinstance(quoted, str) and not _reads(text[start:end], quoted):
        units = text.encode("utf-16-le")  # in which a browser counts
        moved = [len(units[: 2 * at].decode("utf-16-le", "ignore")) for at in (start, end)]
        if not _reads(text[moved[0] : moved[1]], quoted):
            raise row.error(f"the span {quoted[:40]!r} is not at {start} to {end}, where {text[start:end][:40]!r} is.")
        tell("spans whose offsets were read as counting UTF-16 units")
        start, end = moved
    if not 0 <= start < end <= len(text):
        raise row.error(f"the span from {start} to {end} is not within the text's {len(text)} characters. Fix the row.")
    return Span(start, end, label_text(label))


def _reads(found: str, quoted: str) -> bool:
    return found.split() in (quoted.split(), quoted.replace("\\n", "\n").split())


def split_text(tokenizer: Any, text: str) -> tuple[Bounds, list[list[int]]]:
    """Return the words' bounds, and each word's tokens in the text as it is. Words that share a token are merged."""
    starts = {word.start() for word in WORD.finditer(text)}
    options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
    bounds: Bounds = []
    pieces: list[list[int]] = []
    spaces: list[int] = []  # they belong to the word after them
    for offset in range(0, len(text), CHARACTERS_PER_CALL):
        part = text[offset : offset + CHARACTERS_PER_CALL]
        encoded = tokenizer(part, return_offsets_mapping=True, **options)
        for token, (start, end) in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True):
            first = offset + end - len(part[start:end].lstrip())
            last = offset + start + len(part[start:end].rstrip())
            if first >= last:
                spaces.append(token)
                continue
            if not bounds or first > bounds[-1][1] or (first == bounds[-1][1] and first in starts):
                bounds.append([first, last])
                pieces.append([])
            bounds[-1][1] = max(last, bounds[-1][1])
            pieces[-1] += [*spaces, token]
            spaces = []
    return bounds, pieces


def as_tags(bounds: Bounds, spans: list[Span], tell: Tell) -> list[str]:
    """A span takes in the words that it touches. Of spans that overlap, the longest stays."""
    tags = ["O"] * len(bounds)
    for start, end, label in sorted(set(spans), key=lambda span: (span.start - span.end, span)):
        first = bisect_right(bounds, start, key=lambda word: word[1])
        last = bisect_left(bounds, end, key=lambda word: word[0])
        if first >= last or set(tags[first:last]) != {"O"}:
            tell("spans left out because they overlap a longer one, or hold no word")
            continue
        if bounds[first][0] < start or bounds[last - 1][1] > end:
            tell("spans widened to whole words")
        tags[first:last] = [f"B-{label}", *[f"I-{label}"] * (last - first - 1)]
    return tags


def as_spans(text: str, bounds: Bounds, tags: Sequence[str], labels: list[str]) -> list[dict[str, Any]]:
    """Return the spans that `tags` mark, as they are scored. `labels` are all the model's tags."""
    from seqeval.metrics.sequence_labeling import get_entities

    scheme = scheme_of(labels)
    marked = [as_iobes(tag, scheme) for tag in tags] if marks_spans(labels) else [f"S-{tag}" for tag in tags]
    spans = (Span(bounds[first][0], bounds[last][1], label) for label, first, last in get_entities(marked))
    return [span._asdict() | {"text": text[span.start : span.end]} for span in spans]
