"""The corpora of `--data` and `--eval-data`, for pretraining."""

import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from toolkit.base.errors import ToolkitError
from toolkit.base.fingerprint import fingerprint
from toolkit.data.cache import cache_root, cached_value
from toolkit.data.columns import Columns, Row
from toolkit.data.compression import format_suffix
from toolkit.data.corpus import MOST_HELD_OUT, Corpus, Plan, hold_out, without_scored
from toolkit.data.documents import Document, Reader, up_to
from toolkit.data.formats.arrow import class_names, is_stream, stream_rows
from toolkit.data.formats.header import Layout
from toolkit.data.formats.rows import RECORD_SUFFIXES, read_rows
from toolkit.data.order import shuffled, spread
from toolkit.data.pieces import cut_into_pieces, read_with_retries
from toolkit.data.records import Record
from toolkit.data.selection import Selection, UnusedColumns
from toolkit.data.sources import Named, short_names, source_groups, source_key
from toolkit.data.splits import find_splits, sets_to_score, source_name
from toolkit.data.tables import Table
from toolkit.settings.recipe import RecipeSettings

STREAM_SAMPLE = 32_000_000  # characters, from which a tokenizer is trained and a part held out
CHECKED_FILES = 16  # A stream's columns are checked in this many files or shards,
CHECKED_RECORDS = 1000  # and in this many records of each.


def load_corpora(settings: RecipeSettings, *, streaming: bool = False) -> tuple[Corpus, dict[str, Corpus]]:
    """The training corpus, and the evaluation corpora by name (a lone one's is "").

    With no `data`, it is Python's standard library. With no `eval_data`, a part is held out, of each source if they
    have `weights`. With `streaming`, nothing is downloaded or read whole.
    """
    settings = copy(settings)
    settings.eval_data = list(dict.fromkeys(settings.eval_data))
    groups = source_groups(settings)
    found = {name: find_splits(settings, group, tables=False, streaming=streaming) for name, group in groups.items()}
    own_sets = {
        name: dict(zip(short_names([sources[0][0] for sources in scored]), scored, strict=True))
        for name, (_, scored) in found.items()
    }
    to_score = sets_to_score(settings, own_sets)
    root = cache_root(settings.cache_dir)
    plain = Reader(settings.text_column, settings.encoding, settings.delimiter, Layout.of(settings))

    # Each set has its name, its sources, and the characters that a stream reads of it ahead of training.
    scores_all = settings.eval_only and not settings.scores_held_out
    sample = sys.maxsize if scores_all else STREAM_SAMPLE
    sets = [(", ".join(groups[name]) or "Python's standard library", found[name][0], sample) for name in groups]
    sets += [(sources[0][0], sources, MOST_HELD_OUT) for sources in to_score.values()]
    tables = [[_table(named, plain) for named in sources] for _, sources, _ in sets]
    corpora = []
    for place, selection in enumerate(Selection.of(settings).fit(tables)):
        name, sources, size = sets[place]
        reader = replace(plain, selection=selection)
        corpora.append(
            _streamed(name, sources, reader, root, size) if streaming else _corpus(name, sources, reader, root)
        )
        if place >= len(groups) or not (settings.eval_only and to_score):
            _check_columns(corpora[-1], tables[place], reader)
    parts = dict(zip(groups, corpora, strict=False))
    scored = dict(zip(to_score, corpora[len(groups) :], strict=True))

    folds = settings.held_out_by == "tokens"
    plans = {name: Plan(part, folds=folds) for name, part in parts.items() if not own_sets[name]}
    avoided = [] if settings.held_out_by == "text" else list(plans.values())
    valid = {}
    for name in parts:
        if name in plans and scores_all:
            valid[name] = parts[name]
        elif name in plans:
            parts[name], valid[name] = hold_out(parts[name], plans[name], avoided)
    for name in parts if scored and not (settings.eval_only or settings.allow_overlap) else ():
        parts[name] = without_scored(parts[name], [*valid.values(), *scored.values()], folds=folds)
    return parts[""] if len(parts) == 1 else _together(parts), valid | scored


def _table(named: Named, reader: Reader) -> Table:
    """The source's records with all their columns. Plain text has none, and a Hub stream gives only a sample."""
    source = named[1]
    name = source_name(named)

    def read(events: Counter[str]) -> Iterator[Record]:
        if isinstance(source, Path) and format_suffix(source) not in RECORD_SUFFIXES:
            return
        if is_stream(source):
            shards = (stream_rows(source, name, shard) for shard in spread(source.num_shards, CHECKED_FILES))
            rows: Iterator[Any] = chain.from_iterable(islice(shard, CHECKED_RECORDS) for shard in shards)
        else:
            rows = read_rows(source, name, reader.encoding, reader.delimiter, events, layout=reader.layout)
        yield from (Record(dict(row), where) for where, row in rows if isinstance(row, Mapping))

    return Table(name, "", read, class_names(source))


def _check_columns(corpus: Corpus, tables: list[Table], reader: Reader) -> None:
    """Refuse a --text-column that no record has, and unused columns of verdicts and of text."""
    files, records = (CHECKED_FILES, CHECKED_RECORDS) if corpus.pieces else (None, None)

    def check() -> None:
        unused = UnusedColumns(reader.selection)
        for place in spread(len(tables), files):
            table = tables[place]
            column = None
            for record in islice(table.read(Counter()), records):
                if column is None:
                    given = Columns(record, partial(reader.selection.names, table)).find("--text-column", reader.column)
                    column = given or reader.text_columns([record.values], list(record.values), record.where)[0]
                if reader.selection.keeps(record.values):
                    row = Row(record, {"text": column})
                    row.get("text")  # This marks its columns as used.
                    unused.add(row)
        unused.check(corpus.name)

    if "*" not in reader.selection.ignored or "," in (reader.column or ""):
        cached_value(corpus.cache, "columns", corpus.key, check)


def _corpus(name: str, sources: list[Named], reader: Reader, root: Path) -> Corpus:
    def read(events: Counter[str]) -> Iterator[Document]:
        for spec, source in sources:
            yield from reader.read(source, spec, events)

    keys = [source_key(root, named) for named in sources]
    options = reader.column, reader.encoding, reader.delimiter, *reader.layout.key, *reader.selection.key
    return Corpus(name, fingerprint(keys, *options), root, read)


def _streamed(name: str, sources: list[Named], reader: Reader, root: Path, sample: int) -> Corpus:
    """Its sample is `sample` characters of pieces that are drawn without the run's seed."""
    pieces = cut_into_pieces(sources, reader, root)

    def everything(events: Counter[str]) -> Iterator[Document]:
        for turn in range(pieces.count):
            for document, happened in read_with_retries(pieces.read, *shuffled([turn], pieces.count, seed=0)):
                events.update(happened)
                yield from [document] if document else []

    def read(events: Counter[str]) -> Iterator[Document]:
        documents = everything(events)
        yield from up_to(documents, sample)
        if next(documents, None):
            events["characters after which the rest of the stream was left unread"] = sample

    return Corpus(name, fingerprint(pieces.key, sample, *reader.selection.key), root, read, pieces)


def _together(parts: dict[str, Corpus]) -> Corpus:
    first = next(iter(parts.values()))
    keys = [part.key for part in parts.values()]
    if len(set(keys)) < len(keys):
        raise ToolkitError("Two of the sources in --data are the same. Name it once, with the sum of their --weights.")

    def read(events: Counter[str]) -> Iterator[Document]:
        return chain.from_iterable(part.read(events) for part in parts.values())

    return Corpus(", ".join(part.name for part in parts.values()), fingerprint(keys), first.cache, read, weighted=parts)
