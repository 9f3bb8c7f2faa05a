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
from typing import Any, NamedTuple

import chardet
import pyarrow as pa

from toolkit.base.errors import ToolkitError
from toolkit.data.columns import LONGEST_TEXT, RawRow
from toolkit.settings.recipe import RecipeSettings

FORMATS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".parquet": "parquet"}
FORMATS |= {".csv": "delimited", ".tsv": "delimited", ".xlsx": "workbook", ".xlsm": "workbook"}
RECORD_SUFFIXES = tuple(FORMATS)
FORMATS |= dict.fromkeys([".conll", ".conllu", ".iob", ".iob2", ".bio"], "conll")
SPLIT_WORDS = {"train": "train|training", "validation": "validation|valid|val|dev|devel|eval", "test": "test|testing"}
# fsspec is not used: it takes a zip's first member, which may be a README, and needs a further package for zstd.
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


class ReadOptions(NamedTuple):
    """What the user has said about the files. None means detect it. `names` are the columns that flags name."""

    encoding: str | None = None
    delimiter: str | None = None
    header: bool | None = None
    quoting: bool | None = None
    names: frozenset[str] = frozenset()

    @staticmethod
    def of(settings: RecipeSettings) -> "ReadOptions":
        given = [value for name, value in vars(settings).items() if name.endswith("_column") and isinstance(value, str)]
        names = {name for value in given for name in (value, *value.split(",")) if not name.isdigit()}
        return ReadOptions(settings.encoding, settings.delimiter, settings.header, settings.quoting, frozenset(names))

    @property
    def key(self) -> tuple[Any, ...]:
        """The options' part in a digest. Stored streams expect no `header` or `quoting` unless one is given."""
        return self[:2] if self.header is None and self.quoting is None else self[:4]


def split_of(name: str) -> str | None:
    """Return the split that the name of a file, folder or sheet tells, or None if it tells none or several."""
    words = name_words(name)
    found = [split for split, own in SPLIT_WORDS.items() if re.search(rf"\b({own})(set|data)?\b", words)]
    return found[0] if len(found) == 1 else None


def name_words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[^A-Za-z]+", " ", name).lower()


def format_suffix(path: Path) -> str:
    """Return `.jsonl` for `a.jsonl`, for `a.JSONL.gz`, and for a zip archive that holds such a file."""
    if path.suffix.lower() == ".zip":
        members = zip_members(path)
        return Path(*members).suffix.lower() if len(members) == 1 else ".zip"
    return unpacked(path).suffix.lower()


def unpacked(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in OPENERS else path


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
        with zipfile.ZipFile(path) as archive:  # The file stays open until the member is closed.
            return archive.open(min(zip_members(path)))
    except RuntimeError as error:  # This is a password, or a method that Python lacks.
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
    """Open a format that is read from its end. A compressed file is unpacked into a temporary file."""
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
    """Yield lines as `read_lines` does, but refuse a line that is too long."""
    for number, line in enumerate(read_lines(path, encoding, LONGEST_TEXT + 2, events, newline), 1):
        if len(line) > LONGEST_TEXT:
            raise ToolkitError(f"{path}, line {number}: over {LONGEST_TEXT:,} characters. Split or remove it.")
        yield line


def text_rows(path: Path, encoding: str | None, events: Counter[str]) -> Iterator[RawRow]:
    """Yield the file's text, cut at line ends into pieces of at most `LONGEST_PIECE` characters."""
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
    """Yield every line, blank lines too, so that predictions line up with the file."""
    return ((f"{path}, line {number}", line) for number, line in enumerate(_lines(path, encoding, events), 1))


def has_tabs(path: Path, encoding: str | None) -> bool:
    """Return whether each of the file's first lines has a tab, as in a table."""
    return all("\t" in line for line in islice(filter(str.strip, _lines(path, encoding, Counter())), 100))


def paired_rows(source: Path, target: Path, encoding: str | None, events: Counter[str]) -> Iterator[RawRow]:
    """Yield the lines of two aligned files in pairs, after checking that the files are equally long."""
    filled = [bytes(bool(line.strip()) for line in _lines(path, encoding, Counter())) for path in (source, target)]
    sources, targets = map(len, filled)
    if sources != targets and filled[0].rfind(1) != filled[1].rfind(1):  # Only blank lines at the end may differ.
        raise ToolkitError(
            f"{source} has {sources:,} lines, but {target} has {targets:,}. Aligned files must have the same number"
            " of lines. Find where they get out of step."
        )
    pairs = zip_longest(_lines(source, encoding, events), _lines(target, encoding, events), fillvalue="")
    for number, (left, right) in enumerate(pairs, 1):
        if left.strip() or right.strip():
            yield f"{source} and {target}, line {number}", {"source": left, "target": right}
        else:
            events["blank rows skipped"] += 1


def _lines(path: Path, encoding: str | None, events: Counter[str]) -> Iterator[str]:
    """Yield lines without their ends. A stray carriage return is text, unless the file has no other line ends."""
    has_line_feed = next(read_lines(path, encoding, LONGEST_PIECE, Counter(), newline="\n"), "").endswith("\n")
    return (line.rstrip("\r\n") for line in whole_lines(path, encoding, events, "\n" if has_line_feed else None))
