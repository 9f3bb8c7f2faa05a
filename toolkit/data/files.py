"""What a file's name tells, and how to read the file as bytes, as lines or as plain text."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import shutil
import tempfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import lru_cache, partial
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

import chardet
import pyarrow as pa

from toolkit.base.errors import ToolkitError
from toolkit.data.columns import LONGEST_TEXT, RawRow

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
DELIMITED_SUFFIXES = (".csv", ".tsv")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
CONLL_SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio")
TABLE_SUFFIXES = (*DELIMITED_SUFFIXES, *WORKBOOK_SUFFIXES)
RECORD_SUFFIXES = (*JSON_SUFFIXES, ".parquet", *TABLE_SUFFIXES)
SPLIT_WORDS = {"train": "train|training", "validation": "validation|valid|val|dev|devel|eval", "test": "test|testing"}
OPENERS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path, _mode: io.BufferedReader(pa.input_stream(str(path), compression="zstd")),
    ".zip": lambda path, _mode: _open_member(path),
}
UNREADABLE = (OSError, EOFError, lzma.LZMAError, zlib.error, zipfile.BadZipFile)
DESCRIPTIONS = ("readme", "license", "licence", "dataset_info", "dataset_infos")
BLOCK_BYTES = 1 << 16
SEARCHED_BLOCKS = 256
WIDE = ("utf-16", "utf-32")
ESCAPED_BYTE = re.compile("[\udc80-\udcff]")
LONGEST_PIECE = 1_000_000  # characters; bounds the memory that one huge text file takes
LONGEST_LINE = 1 << 30


def split_of(name: str) -> str | None:
    """Returns None if the name tells no split, or several, as `train_dev.csv` does."""
    found = [
        split for split, words in SPLIT_WORDS.items() if re.search(rf"\b({words})(set|data)?\b", _name_words(name))
    ]
    return found[0] if len(found) == 1 else None


def without_split(name: str) -> str:
    """The name's other words: "wiki txt" for both `wiki.train.txt` and `wiki_test_2.txt`."""
    return " ".join(word for word in _name_words(name).split() if not split_of(word))


def _name_words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[^A-Za-z]+", " ", name).lower()


def format_suffix(path: Path) -> str:
    """`.jsonl` for `a.jsonl`, for `a.JSONL.gz`, and for a zip archive that holds such a file."""
    if path.suffix.lower() == ".zip":
        members = zip_members(path)
        return Path(*members).suffix.lower() if len(members) == 1 else ".zip"
    return (path.with_suffix("") if path.suffix.lower() in OPENERS else path).suffix.lower()


def zip_members(path: Path) -> dict[str, int]:
    """Return the size of each data file in an archive, by name. A broken archive has none."""
    try:
        with zipfile.ZipFile(path) as archive:
            sizes = {item.filename: item.file_size for item in archive.infolist()}
    except UNREADABLE:
        return {}
    sizes = {name: size for name, size in sizes.items() if not re.search(r"(^|/)(\.|__MACOSX)|/$", name)}
    return {name: size for name, size in sizes.items() if Path(name).stem.lower() not in DESCRIPTIONS} or sizes


def _open_member(path: Path) -> Any:
    try:
        with zipfile.ZipFile(path) as archive:  # the file stays open until the member is closed
            return archive.open(min(zip_members(path)))
    except RuntimeError as error:  # a password, or a method that Python lacks
        raise ToolkitError(f"Could not read {path}: it is encrypted, or packed in a rare way. Unpack it.") from error


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """Open the file, unpacked. An error in opening or reading it becomes a `ToolkitError`."""
    try:
        with OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
            yield file
    except UNREADABLE as error:
        raise ToolkitError(f"Could not read {path}: {error}.") from error


@contextmanager
def open_seekable(path: Path) -> Iterator[Any]:
    """For formats that are read from their end: a compressed file is unpacked into a temporary one."""
    is_packed = path.suffix.lower() in OPENERS
    with open_bytes(path) as file, tempfile.TemporaryFile() if is_packed else nullcontext(file) as seekable:
        if is_packed:
            shutil.copyfileobj(file, seekable)
        yield seekable


def encoding_of(path: Path, given: str | None = None) -> str:
    """Return the name of the codec that is `given`, or else of the codec that chardet detects."""
    status = path.stat()
    try:
        return codecs.lookup(given or _detect(path, status.st_ino, status.st_size, status.st_ctime_ns)).name
    except LookupError as error:
        raise ToolkitError(f"--encoding {given} is unknown. Examples: utf-8, utf-16, cp1252, shift_jis.") from error


@lru_cache(64)  # A table is opened many times.
def _detect(path: Path, *_version: int) -> str:
    # chardet looks at 200 kB only, so its sample starts at the first block that is not plain ASCII.
    with open_bytes(path) as file:
        blocks = islice(iter(partial(file.read, BLOCK_BYTES), b""), SEARCHED_BLOCKS)
        telling = next((block for block in blocks if not block.isascii() or b"\0" in block), b"")
        sample = telling and telling + file.read(3 * BLOCK_BYTES)
    found = chardet.detect(sample, compat_names=False)["encoding"]
    if found in (None, "ascii"):
        return "utf-8"
    # For one stray byte, chardet gives up UTF-8, which would garble every other accent. Reading reports that byte.
    text = sample.decode("utf-8", "replace")
    accents = len(text) - len(text.encode("ascii", "ignore"))
    return "utf-8" if accents > 2 * text.count("\ufffd") and not found.startswith(WIDE) else found


def is_binary(path: Path) -> bool:
    with open_bytes(path) as file:
        head = file.read(4096)
    has_nul = b"\0" in head and not head.startswith(codecs.BOM_UTF8)
    return head.startswith(b"%PDF") or (has_nul and not encoding_of(path).startswith(WIDE))


def read_lines(
    path: Path, encoding: str | None, longest: int, events: Counter[str], newline: str | None = None
) -> Iterator[str]:
    """Yield lines that end in "\\n" whatever the file used, or only at `newline`. A line over `longest` is cut up."""
    chosen = encoding_of(path, encoding)
    if not encoding and not chosen.startswith("utf"):
        events[f"files read as {chosen} (--encoding overrides that)"] += 1
    # Escaping, and looking for the escapes, finds the line of a bad byte; a strict decoder reads ahead of it.
    errors = "strict" if chosen.startswith(WIDE) else "surrogateescape"
    number = 1
    try:
        with open_bytes(path) as raw, io.TextIOWrapper(raw, chosen, errors, newline) as file:
            for line in iter(partial(file.readline, longest), ""):
                if not line.isascii() and ESCAPED_BYTE.search(line):
                    raise ToolkitError(f"{path}, line {number}: not valid {chosen}. Fix the file, or pass --encoding.")
                number += line.endswith("\n")
                yield line.removeprefix("\ufeff")  # not only on the first line: files get concatenated
    except (UnicodeError, LookupError) as error:
        raise ToolkitError(f"{path} is not valid {chosen}: {error}. Fix the file, or pass --encoding.") from error


def whole_lines(path: Path, encoding: str | None, events: Counter[str], newline: str | None = None) -> Iterator[str]:
    """Like `read_lines`, but a line that is too long is refused."""
    for number, line in enumerate(read_lines(path, encoding, LONGEST_TEXT + 2, events, newline), 1):
        if len(line) > LONGEST_TEXT:
            raise ToolkitError(f"{path}, line {number}: over {LONGEST_TEXT:,} characters. Split or remove it.")
        yield line


def text_rows(path: Path, encoding: str | None, events: Counter[str]) -> Iterator[RawRow]:
    lines: list[str] = []
    size = 0
    unbroken = 0
    for line in read_lines(path, encoding, LONGEST_PIECE, events):
        unbroken = 0 if line.endswith("\n") else unbroken + len(line)
        if unbroken > LONGEST_LINE:
            raise ToolkitError(f"{path} has a line of over {LONGEST_LINE:,} characters. If it is text, break it up.")
        if size + len(line) > LONGEST_PIECE:
            events[f"cuts made in text files, to keep documents within {LONGEST_PIECE:,} characters"] += 1
            yield str(path), "".join(lines)
            lines = []
            size = 0
        lines.append(line)
        size += len(line)
    yield str(path), "".join(lines)


def line_rows(path: Path, encoding: str | None, events: Counter[str]) -> Iterator[RawRow]:
    """Blank ones too, so that what is made of them lines up with the file."""
    return ((f"{path}, line {number}", line) for number, line in enumerate(_lines(path, encoding, events), 1))


def has_tabs(path: Path, encoding: str | None) -> bool:
    """In each of its first lines, as a table has."""
    return all("\t" in line for line in islice(filter(str.strip, _lines(path, encoding, Counter())), 100))


def paired_rows(source: Path, target: Path, encoding: str | None, events: Counter[str]) -> Iterator[RawRow]:
    """The line counts are compared first, so that no row is given from files that are out of step."""
    (sources, last_source) = _count(source, encoding)
    (targets, last_target) = _count(target, encoding)
    if max(last_source, last_target) > min(sources, targets) or (sources != targets and last_source != last_target):
        raise ToolkitError(
            f"{source} has {sources:,} lines, but {target} has {targets:,}. Line n of one must belong to line n of the"
            " other: find where they part."
        )
    pairs = zip_longest(_lines(source, encoding, events), _lines(target, encoding, events), fillvalue="")
    for number, (left, right) in enumerate(pairs, 1):
        if left.strip() or right.strip():
            yield f"{source} and {target}, line {number}", {"source": left, "target": right}
        else:
            events["blank rows skipped"] += 1


def _count(path: Path, encoding: str | None) -> tuple[int, int]:
    """The number of lines, and that of the last with text."""
    number = 0
    last = 0
    for number, line in enumerate(_lines(path, encoding, Counter()), 1):
        last = number if line.strip() else last
    return number, last


def _lines(path: Path, encoding: str | None, events: Counter[str]) -> Iterator[str]:
    """A stray carriage return is text, as it is to `wc -l`, unless the file has no other line ends."""
    has_line_feed = next(read_lines(path, encoding, LONGEST_PIECE, Counter(), newline="\n"), "").endswith("\n")
    return (line.rstrip("\r\n") for line in whole_lines(path, encoding, events, "\n" if has_line_feed else None))
