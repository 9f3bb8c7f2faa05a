"""The data pipeline of every recipe.

1. `_select_sets` opens the sources as tables of records (`sources.py`), and applies `--where` (`selection.py`).
2. Each set is prepared. Fine-tuning encodes its records as examples (`examples.py`). Pretraining reads them as a corpus
   of documents (`corpus.py`), which the recipe later tokenises (`tokens.py`) and packs or streams.
3. A source with no evaluation set has a part held out, and whatever is scored is removed from training.

What is prepared is kept in the cache (`cache.py`).
"""

import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import xxhash

from toolkit.base.console import note, printable, say
from toolkit.base.errors import ToolkitError
from toolkit.base.fingerprint import fingerprint
from toolkit.checkpoint.saved_settings import complete_settings
from toolkit.data.cache import cache_root, cached_value
from toolkit.data.columns import Record
from toolkit.data.corpus import Corpus, Document, content_hash, open_corpus
from toolkit.data.examples import INPUT_HASHES, Encoder, Examples, InputEncoder, prepare_examples, selected_rows, survey
from toolkit.data.mixture import mix
from toolkit.data.order import evenly_spaced
from toolkit.data.selection import Selection, select
from toolkit.data.sources import Table, load_tables, nothing_left, short_names
from toolkit.settings.recipe import RecipeSettings

STREAM_SAMPLE = 32_000_000  # A stream's tokenizer and held-out part come from this many characters.
PREVIEWED = 3
EXAMPLES_SHARE = 0.1
MOST_EXAMPLES = 2000
CHARACTERS_SHARE = 0.05
MOST_CHARACTERS = 4_000_000  # This gives about a million targets, which is enough for a steady loss.
SHORTEST_TAIL = 2  # A single ready id gives no target.
TEXT_FILE = re.compile(r"\.txt(\.\w+)?(,|$)", re.IGNORECASE)  # Such a file often has an example on each line.
FEWEST_LINE_WORDS = 5  # A shorter line, such as a heading, may recur by chance.
LEAKED = "examples left out of training because their input is also scored"


class Sets(NamedTuple):
    """The training `sources` and the `scored` sets by name. `to_split` names the sources to hold a part out of."""

    sources: dict[str, Selection]
    scored: dict[str, Selection]
    to_split: list[str]


def _select_sets(
    settings: RecipeSettings, load: Callable[[Any], tuple[list[Table], dict[str, list[Table]]]], *, pairs: bool = False
) -> Sets:
    """Return the sets that the settings name. `load(settings)` returns one source's tables, as `load_tables` does.

    Without `weights`, all of `data` is one source, named "". With `pairs`, one weight may be for two aligned files.
    """
    data = settings.data
    count = len(settings.weights)
    if count and len(data) not in (count, 2 * count if pairs else count):
        raise ToolkitError(f"--weights has {count} values and --data {len(data)}. Give one weight for each source.")
    size = len(data) // (count or 1)
    train: dict[str, list[Table]] = {}
    valid: dict[str, list[Table]] = {}
    unscored = []
    for place, source in enumerate(short_names(data[::size]) if count else [""]):
        tables, sets = load(replace(settings, data=data[size * place : size * (place + 1)]))
        if tables:
            train[source] = tables
        if not sets:
            unscored.append(source)
        valid |= {name if settings.eval_data else source or name: found for name, found in sets.items()}
    selections = select(settings, [*train.values(), *valid.values()])
    sources = dict(zip(train, selections[: len(train)], strict=True))
    scored = dict(zip(valid, selections[len(train) :], strict=True))
    if settings.eval_only and not settings.scores_held_out:
        return Sets(sources, {name: sources[name] for name in unscored} | scored, [])
    return Sets(sources, scored, unscored)


def load_corpora(settings: RecipeSettings, *, streaming: bool = False) -> tuple[Corpus, dict[str, Corpus]]:
    """Return the training corpus, and the evaluation corpora by name. A lone evaluation corpus is named "".

    With no `data`, the corpus is Python's standard library. With no `eval_data`, a part is held out, of each source if
    they have `weights`. With `streaming`, nothing is downloaded or read whole.
    """
    settings = complete_settings(settings, fixed=["precision"])  # A saved run keeps its rules for reading data.
    sets = _select_sets(settings, partial(load_tables, plain="corpus", streaming=streaming))
    prepare = partial(open_corpus, settings, streaming=streaming)
    train = {}
    for name, selection in sets.sources.items():
        train[name] = prepare(selection, sample=STREAM_SAMPLE, check=name in sets.to_split or not settings.eval_only)
    scored = {}
    for name, selection in sets.scored.items():
        is_source = selection is sets.sources.get(name)  # --eval-only scores all of --data.
        scored[name] = prepare(selection, sample=sys.maxsize if is_source else MOST_CHARACTERS, check=True)

    rest, held_out = _split_corpora({name: train[name] for name in sets.to_split}, settings)
    train |= rest
    valid = held_out | scored
    if scored and not settings.eval_only and not settings.allow_overlap:
        train = {name: _without_scored_documents(part, valid, settings) for name, part in train.items()}
    if len(train) == 1:
        return train[""], valid

    def read(events: Counter[str]) -> Iterator[Document]:
        return chain.from_iterable(part.read(events) for part in train.values())

    keys = [part.key for part in train.values()]
    if len(set(keys)) < len(keys):  # Their streams would share one cursor.
        raise ToolkitError("Two of the sources in --data are the same. Name it once, with the sum of their --weights.")
    name = ", ".join(part.name for part in train.values())
    return Corpus(name, fingerprint(keys), cache_root(settings.cache_dir), read, weighted=train), valid


def load_examples(encoder: Encoder) -> tuple[Any, dict[str, Examples]]:
    """Return the training examples, and the evaluation sets by name. A lone set is named "".

    Every record has been checked when this returns. With no evaluation data, a part is held out. With `weights`, the
    training examples are a mixture. They are None only under `eval_only`, or under `preview`, which prints some.
    Under `predict`, the sets are the records to predict, for `toolkit.predict`.
    """
    settings = encoder.settings
    if settings.predict:
        return None, _load_inputs(encoder)
    if not settings.data and not (settings.eval_data and (settings.eval_only or settings.preview)):
        raise ToolkitError("There is no data. Give --data a file, a folder or a Hub data set.")
    sets = _select_sets(settings, encoder.tables, pairs=encoder.plain == "pairs")
    if not settings.eval_only and not settings.allow_overlap:
        sets = _without_scored_lines(sets, settings)
    survey(encoder, list((sets.sources or sets.scored).values()))
    needed = sets.to_split if settings.eval_only else sets.sources
    train = {name: prepare_examples(encoder, sets.sources[name]) for name in needed}
    valid = {name: prepare_examples(encoder, selection) for name, selection in sets.scored.items()}

    for name in sets.to_split:
        train[name], valid[name] = _split_examples(train[name], settings)
    if not settings.eval_data:  # The sets come in the order of their sources.
        valid = {name: valid[name] for name in [*sets.sources, *valid] if name in valid}
    if not settings.eval_only:
        train = {name: _without_scored_examples(part, valid, settings, name) for name, part in train.items()}
    if settings.preview:
        _preview(encoder, train, valid)
    return mix(train, settings.weights) if train and len(train) == len(sets.sources) else None, valid


def _load_inputs(encoder: Encoder) -> dict[str, Examples]:
    settings = encoder.settings
    inputs = InputEncoder(encoder)
    _, sets = encoder.tables(replace(settings, data=[], weights=[], eval_data=settings.predict))
    # With --data, this is a run's own command, whose conditions were written for the training data.
    selections = select(settings, list(sets.values()), is_optional=bool(settings.data))
    encoder.prepare_for_inputs(selected_rows(inputs, selections, Counter()))
    encoded = {name: prepare_examples(inputs, selection) for name, selection in zip(sets, selections, strict=True)}
    if settings.preview:
        _preview(inputs, {}, encoded)
    return encoded


def _preview(encoder: Encoder, train: Mapping[str, Examples], valid: Mapping[str, Examples]) -> None:
    """Print a few examples with what is trained on in ⟦brackets⟧, and each set's lengths and dropped records."""
    sets = {f"Training {name}".strip(): examples for name, examples in train.items()}
    sets |= {f"Evaluation {name}".strip(): examples for name, examples in valid.items()}
    first = next(iter(sets.values()))
    legend = "" if encoder.settings.predict else " Trained on: ⟦what is in brackets⟧"
    for place in evenly_spaced(len(first), PREVIEWED):
        example = first[place]
        say(f"\nRecord {example['index']}, {encoder.length(example):,} tokens.{legend}")
        say(printable(encoder.show(example)))
    say("")
    for name, examples in sets.items():
        marks = np.percentile(examples.column("tokens"), [50, 90, 99, 100], method="inverted_cdf")
        lengths = "median {:,}, 90% {:,}, 99% {:,}, longest {:,}".format(*map(int, marks))
        say(f"{name}: {len(examples):,} examples. Tokens: {lengths}.")
        if not examples.held_out:
            cut = examples.events.get(encoder.cut_event, 0)
            say(f"  Of {examples.info['records']:,} records read: {cut:,} cut, {examples.dropped:,} dropped.")


# A part is held out by hashes of its content, so neither the seed nor the order matters. Stored runs depend on each
# choice, so the rules for examples and for documents must both keep their results.


def _split_examples(examples: Examples, settings: RecipeSettings) -> tuple[Examples, Examples]:
    """Return the examples to train on, and about a tenth to score. Equal inputs fall on one side."""
    groups = examples.column("group")
    kept = np.isin(groups, examples.info["keep"])
    if settings.held_out_by != "text":
        groups = _merged_groups(groups, [examples.column(name) for name in INPUT_HASHES])
    distinct, sizes = np.unique(groups, return_counts=True)
    target = min(max(1, round(EXAMPLES_SHARE * len(groups))), MOST_EXAMPLES)
    free = ~np.isin(distinct, groups[kept]) & (sizes <= 2 * target) & (sizes < len(groups))
    if not free.any():
        raise ToolkitError("--data has too few distinct examples to hold some out. Give more, or --eval-data.")
    count = np.searchsorted(sizes[free].cumsum(), target) + 1
    held = np.isin(groups, distinct[free][:count])
    say(f"Held out {held.sum():,} of {len(held):,} examples to score on.")
    return examples.subset(~held), examples.subset(held, held_out=True)


def _merged_groups(groups: np.ndarray, hashes: list[np.ndarray]) -> np.ndarray:
    """Give examples that agree in any of the hashes, directly or through other examples, their least group."""
    while True:
        before = groups
        for column in hashes:
            _, alike = np.unique(column, return_inverse=True)
            least = np.full(len(groups), np.iinfo(np.int64).max)
            np.minimum.at(least, alike, groups)
            groups = least[alike]
        if np.array_equal(groups, before):
            return groups


def _without_scored_examples(
    train: Examples, valid: Mapping[str, Examples], settings: RecipeSettings, name: str
) -> Examples:
    """Return the examples of the source `name` whose input is in no evaluation set."""
    shared = np.zeros(len(train), dtype=bool)
    for scored in valid.values():
        for column in INPUT_HASHES:
            shared |= np.isin(train.column(column), scored.column(column))
    # --allow-overlap is about evaluation data. A source that is split still avoids what the other sources hold out.
    is_split = train.chosen is not None and settings.held_out_by != "text"
    if not shared.any() or (settings.allow_overlap and (shared.all() or not is_split)):
        return train
    if shared.all():
        raise nothing_left(name or "--data")
    rest = train.subset(~shared)
    rest.events[LEAKED] = int(shared.sum())
    note(f"{name or '--data'}: {LEAKED}: {shared.sum():,}.")
    return rest


class Choice(NamedTuple):
    """The held-out documents' hashes by content and by words. `tail` is the share of each, or 0 for all of it."""

    contents: set[int]
    words: set[int]
    tail: float


def _split_corpora(
    corpora: Mapping[str, Corpus], settings: RecipeSettings
) -> tuple[dict[str, Corpus], dict[str, Corpus]]:
    """Return the part of each corpus to train on, and the part to score. What one holds out, none trains on."""
    folds = settings.held_out_by == "tokens"
    choices = {name: _cached_choice(corpus, folds) for name, corpus in corpora.items()}
    avoided = [] if settings.held_out_by == "text" else list(corpora)
    rules = [corpora[name].key for name in avoided] + (["folds"] if folds else [])

    def split(corpus: Corpus, own: Choice) -> tuple[Corpus, Corpus]:
        def rest(documents: Iterator[Document], _: Counter[str]) -> Iterator[Document]:
            for document in documents:
                words = _words_hash(document.content, folds) if avoided else None
                tails = [choices[name].tail for name in avoided if words in choices[name].words]
                if content_hash(document) in own.contents:
                    tails.append(own.tail)
                if not tails:
                    yield document
                elif all(tails):
                    size = max(1, round(max(tails) * len(document.content)))
                    yield document._replace(content=document.content[:-size])

        def held(_: Counter[str]) -> Iterator[Document]:
            for document in corpus.read(Counter()):  # The training part counts the events.
                if content_hash(document) in own.contents:
                    yield document._replace(content=document.content[-round(own.tail * len(document.content)) :])

        name = f"the held-out part of {corpus.name}"
        held_out = Corpus(name, fingerprint(corpus.key, "held out", True), corpus.cache, held)
        return corpus.filtered(fingerprint(corpus.key, "held out", False, *rules), rest), held_out

    train = {}
    valid = {}
    for name, corpus in corpora.items():
        train[name], valid[name] = split(corpus, choices[name])
    return train, valid


def _cached_choice(corpus: Corpus, folds: bool) -> Choice:
    key = fingerprint(corpus.key, folds)
    contents, words, tail = cached_value(corpus.cache, "plan", key, lambda: _choose(corpus, folds))
    return Choice(set(contents), set(words), tail)


def _choose(corpus: Corpus, folds: bool) -> tuple[list[int], list[int], float]:
    """Choose about 5% of the text, in whole documents or, where they are too few and large, from the end of each."""
    found = ((content_hash(d), _words_hash(d.content, folds), len(d.content)) for d in corpus.read(Counter()))
    hashes, words, sizes = np.fromiter(found, (np.uint64, 3)).T
    if not len(sizes):
        raise ToolkitError(f"{corpus.name} holds no text.")
    distinct, groups = np.unique(hashes, return_inverse=True)
    target = min(CHARACTERS_SHARE * sizes.sum(), MOST_CHARACTERS)
    chosen = []
    held = 0.0
    for digest, size in zip(distinct, np.bincount(groups, weights=sizes.astype(float)), strict=True):
        if held < target and held + size <= 2 * target:
            chosen.append(int(digest))
            held += size
    if held >= target / 2:
        return chosen, words[np.isin(hashes, np.array(chosen, np.uint64))].tolist(), 0.0
    tail = float(target / sizes.sum())
    large = np.round(tail * sizes) >= SHORTEST_TAIL
    if not large.any():
        raise ToolkitError(f"{corpus.name} is too small to hold a part out. Give more --data, or --eval-data.")
    return hashes[large].tolist(), words[large].tolist(), tail


def _without_scored_documents(corpus: Corpus, valid: Mapping[str, Corpus], settings: RecipeSettings) -> Corpus:
    """Return the corpus without the documents and lines that are scored. The key changes only if any are removed."""
    folds = settings.held_out_by == "tokens"
    unscored = _text_filter([part.read for part in valid.values()], TEXT_FILE.search, folds)

    def keep(documents: Iterator[Document], events: Counter[str]) -> Iterator[Document]:
        for document in documents:
            if content := unscored(document, events):
                yield document._replace(content=content)

    def count() -> list[int]:
        events: Counter[str] = Counter()
        kept = sum(1 for _ in keep(corpus.read(events), events))
        return [kept, events[LEAKED]]

    key = fingerprint(corpus.key, [part.key for part in valid.values()], folds)
    kept, leaked = cached_value(corpus.cache, "leaks", key, count)
    if leaked and not kept:
        raise nothing_left(corpus.name)
    return corpus.filtered(key if leaked else corpus.key, keep)


def _without_scored_lines(sets: Sets, settings: RecipeSettings) -> Sets:
    """Return the sets without the lines of text files that are scored, since one example may hold many lines."""
    scored = [table for selection in sets.scored.values() for table in selection.tables if table.format == "documents"]

    def documents(table: Table, events: Counter[str]) -> Iterator[Document]:
        return (Document(record.values["text"], record.where) for record in table.read(events))

    folds = settings.held_out_by == "tokens"
    unscored = _text_filter([partial(documents, table) for table in scored], lambda _: True, folds)

    def read(table: Table, events: Counter[str]) -> Iterator[Record]:
        return (Record({"text": unscored(document, events)}, document.where) for document in documents(table, events))

    def filtered(table: Table) -> Table:
        if not scored or table.format != "documents":
            return table
        return replace(table, key=fingerprint(table.key, [other.key for other in scored]), read=partial(read, table))

    sources = {name: replace(own, tables=list(map(filtered, own.tables))) for name, own in sets.sources.items()}
    return sets._replace(sources=sources)


def _text_filter(
    scored: list[Callable[[Counter[str]], Iterator[Document]]], has_lines: Callable[[str], object], folds: bool
) -> Callable[[Document, Counter[str]], str | Sequence[int]]:
    """Return a function that gives the part of a document that is not scored, and counts what it removes.

    `has_lines(where)` says whether a document's lines count as documents too. The `scored` documents are read on the
    first call, so a launch whose cache is full does not read them.
    """

    def lines_of(document: Document) -> list[str]:
        return str(document.content).splitlines(keepends=True) if has_lines(document.where) else []

    @cache
    def hashes() -> set[int]:
        found = set()
        for document in chain.from_iterable(read(Counter()) for read in scored):
            lines = [line for line in lines_of(document) if len(line.split()) >= FEWEST_LINE_WORDS]
            found |= {_words_hash(text, folds) for text in (document.content, *lines)}
        return found

    def unscored(document: Document, events: Counter[str]) -> str | Sequence[int]:
        if _words_hash(document.content, folds) in hashes():
            events[LEAKED] += 1
            return ""
        lines = lines_of(document)
        kept = [line for line in lines if _words_hash(line, folds) not in hashes()]
        if len(kept) == len(lines):
            return document.content
        events[LEAKED] += len(lines) - len(kept)
        return "".join(kept) if any(map(str.strip, kept)) else ""

    return unscored


def _words_hash(content: str | Sequence[int], folds: bool) -> int:
    """Return a hash that ignores spacing and, if `folds`, the case and accents that an uncased tokenizer removes."""
    text = str(content)
    if folds:
        text = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text)).casefold()
    return xxhash.xxh3_64_intdigest(" ".join(text.split()).encode())
