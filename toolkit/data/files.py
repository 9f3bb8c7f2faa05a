"""What a file's name tells, and how to open the file as bytes or as lines."""

import codecs
import glob
import io
import lzma
import os
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import fsspec

from toolkit.base.errors import ToolkitError
from toolkit.settings.recipe import RecipeSettings

# To add a format, list its suffixes here, and give it a reader in `sources._read`.
BINARY_FORMATS = {".parquet": "parquet", ".xlsx": "workbook", ".xlsm": "workbook"}
TEXT_FORMATS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "delimited", ".tsv": "delimited"}
RECORD_SUFFIXES = (*TEXT_FORMATS, *BINARY_FORMATS)
FORMATS = TEXT_FORMATS | BINARY_FORMATS | dict.fromkeys([".conll", ".conllu", ".iob", ".iob2", ".bio"], "conll")
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zip": "zip"}
OTHER_SPREADSHEETS = (".xls", ".xlsb", ".ods", ".numbers")
FILE_SUFFIXES = (".txt", ".md", *FORMATS, *OTHER_SPREADSHEETS, *COMPRESSIONS)
FILE_PART = re.compile(r"(?P<file>.+\.(?:(?P<workbook>xls[xm])|json))@(?P<part>.+)", re.IGNORECASE)
HUB_NAME = re.compile(r"(?P<name>[^:@#]+)(:(?P<config>[^:@#]+))?(@(?P<split>[^#]+))?(#(?P<revision>.+))?")
SPLIT_WORDS = {"train": "train|training", "validation": "validation|valid|val|dev|devel|eval", "test": "test|testing"}
DESCRIPTIONS = ("readme", "license", "licence", "dataset_info", "dataset_infos")
READ_ERRORS = (OSError, EOFError, lzma.LZMAError, zlib.error, zipfile.BadZipFile)
BLOCK_BYTES = 1 << 16
SEARCHED_BLOCKS = 256
WIDE_ENCODINGS = ("utf-16", "utf-32")
ESCAPED_BYTE = re.compile("[\udc80-\udcff]")
LONGEST_LINE = 1 << 24  # This is in characters, and would hold some thirty novels.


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


def require_source(spec: str) -> None:
    """Refuse a data source that names nothing on this machine, and cannot be a Hub id."""
    if not spec.strip():
        raise ToolkitError("A data source is an empty string. Name a file, a folder or a Hub data set.")
    path = str(Path(os.path.expanduser(spec)))
    part = FILE_PART.fullmatch(os.path.expanduser(spec))
    is_local = os.path.exists(path) or (part and os.path.isfile(part["file"]))
    if is_local or any(glob.iglob(path, recursive=True)):
        return
    parts = HUB_NAME.fullmatch(spec)
    name = parts["name"] if parts else spec
    is_hub_id = Path(name).suffix.lower() not in FILE_SUFFIXES and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)
    if not is_hub_id and not os.path.isdir(os.path.expanduser(name)):
        raise ToolkitError(f"There is no file or folder {spec}.")


def split_of(name: str) -> str | None:
    """Return the split that the name of a file, folder or sheet tells, or None if it tells none or several."""
    words = name_words(name)
    found = [split for split, own in SPLIT_WORDS.items() if re.search(rf"\b({own})(set|data)?\b", words)]
    return found[0] if len(found) == 1 else None


def name_words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[^A-Za-z]+", " ", name).lower()


def is_description(path: Path) -> bool:
    """Return whether the file describes a data set, as a README or a licence does."""
    return path.stem.lower() in DESCRIPTIONS


def format_suffix(path: Path) -> str:
    """Return `.jsonl` for `a.jsonl`, for `a.JSONL.gz`, and for a zip archive that holds such a file."""
    if path.suffix.lower() == ".zip":
        members = zip_members(path)
        return Path(*members).suffix.lower() if len(members) == 1 else ".zip"
    return without_compression(path).suffix.lower()


def without_compression(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path


def zip_members(path: Path) -> dict[str, int]:
    """Return the size of each data file in an archive, by name. A broken archive has none."""
    try:
        with zipfile.ZipFile(path) as archive:
            sizes = {item.filename: item.file_size for item in archive.infolist()}
    except READ_ERRORS:
        return {}
    sizes = {name: size for name, size in sizes.items() if not re.search(r"(^|/)(\.|__MACOSX)|/$", name)}
    return {name: size for name, size in sizes.items() if not is_description(Path(name))} or sizes


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """Open the file, decompressed. An error in opening or reading it becomes a `ToolkitError`."""
    try:
        with _open(path, COMPRESSIONS.get(path.suffix.lower())) as file:
            yield file
    except READ_ERRORS as error:
        raise ToolkitError(f"Could not read {path}: {error}.") from error


def _open(path: Path, compression: str | None) -> Any:
    if compression is None:
        return path.open("rb")
    if compression == "zstd":  # fsspec would need a further package for this.
        import pyarrow as pa  # `--help` imports this module, and should not wait for pyarrow.

        return io.BufferedReader(pa.input_stream(str(path), compression))
    if compression == "zip":  # fsspec would take the first member, which may be a README.
        try:
            with zipfile.ZipFile(path) as archive:  # The file stays open until the member is closed.
                return archive.open(min(zip_members(path)))
        except RuntimeError as error:
            raise OSError("it is encrypted, or compressed in a rare way. Unpack it") from error
    return fsspec.core.OpenFile(fsspec.filesystem("file"), str(path.absolute()), compression=compression)


@contextmanager
def open_seekable(path: Path) -> Iterator[Any]:
    """Open a format that is read from its end. A compressed file is decompressed into a temporary file."""
    with open_bytes(path) as file:
        if path.suffix.lower() not in COMPRESSIONS:
            yield file
        else:
            with tempfile.TemporaryFile() as copy:
                shutil.copyfileobj(file, copy)
                yield copy


def encoding_of(path: Path, given: str | None = None) -> str:
    """Return the name of the codec that is `given`, or else of the codec that chardet detects."""
    status = path.stat()
    try:
        return codecs.lookup(given or _detect(path, status.st_ino, status.st_size, status.st_ctime_ns)).name
    except LookupError as error:
        raise ToolkitError(f"--encoding {given} is unknown. Examples: utf-8, utf-16, cp1252, shift_jis.") from error


@lru_cache(64)  # A table is opened many times.
def _detect(path: Path, *_version: int) -> str:
    import chardet  # A Run on data in memory needs no chardet, which GPU images often lack.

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
    return "utf-8" if accents > 2 * text.count("\ufffd") and not found.startswith(WIDE_ENCODINGS) else found


def is_binary(path: Path) -> bool:
    with open_bytes(path) as file:
        head = file.read(4096)
    has_nul = b"\0" in head and not head.startswith(codecs.BOM_UTF8)
    return head.startswith(b"%PDF") or (has_nul and not encoding_of(path).startswith(WIDE_ENCODINGS))


def line_chunks(path: Path, encoding: str | None, size: int, newline: str | None = None) -> Iterator[str]:
    """Yield the file's lines, and a line of over `size` characters in chunks. `newline` is as in `open`."""
    encoding = encoding_of(path, encoding)
    advice = "Fix the file, or pass --encoding."
    # A strict decoder reads ahead of the bad byte. Escaping it, and looking for the escape, finds its line.
    errors = "strict" if encoding.startswith(WIDE_ENCODINGS) else "surrogateescape"
    number = 1
    try:
        with open_bytes(path) as raw, io.TextIOWrapper(raw, encoding, errors, newline) as file:
            while line := file.readline(size):
                if not line.isascii() and ESCAPED_BYTE.search(line):
                    raise ToolkitError(f"{path}, line {number}: not valid {encoding}. {advice}")
                number += line.endswith("\n")
                yield line.removeprefix("\ufeff")  # Concatenated files have byte-order marks on later lines too.
    except (UnicodeError, LookupError) as error:
        raise ToolkitError(f"{path} is not valid {encoding}: {error}. {advice}") from error


def read_lines(
    path: Path, encoding: str | None = None, longest: int = LONGEST_LINE, *, newline: str | None = None
) -> Iterator[str]:
    """Yield the file's lines with their ends, and refuse a line of over `longest` characters."""
    for number, line in enumerate(line_chunks(path, encoding, longest + 2, newline), 1):
        if len(line) > longest:
            raise ToolkitError(f"{path}, line {number}: over {longest:,} characters. Split or remove the line.")
        yield line
