"""Lines of text from a file, however it was saved."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from toolkit.errors import ToolkitError

OPENERS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path, _mode: io.BufferedReader(pa.input_stream(str(path), compression="zstd")),
}
BYTE_ORDER_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16's, which it begins with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
]
UNREADABLE = (OSError, EOFError, lzma.LZMAError, zlib.error)
ESCAPED_BYTE = re.compile("[\udc80-\udcff]")


def format_suffix(path: Path) -> str:
    """`.jsonl` for both `a.jsonl` and `a.JSONL.gz`."""
    return (path.with_suffix("") if path.suffix.lower() in OPENERS else path).suffix.lower()


def open_bytes(path: Path) -> Any:
    return OPENERS.get(path.suffix.lower(), open)(path, "rb")


def is_binary(path: Path) -> bool:
    try:
        with open_bytes(path) as file:
            head = file.read(4096)
    except UNREADABLE as error:
        raise ToolkitError(f"Could not read {path}: {error}.") from error
    return head.startswith(b"%PDF") or (b"\0" in head and _wide_encoding(head) is None)


def read_lines(path: Path, encoding: str | None, longest: int, tell: Callable[[str], None]) -> Iterator[str]:
    """Lines that end in "\\n" whatever the file used; one over `longest` characters comes in pieces."""
    try:
        chosen = codecs.lookup(encoding).name if encoding else _detect_encoding(path)
        if chosen == "cp1252" and not encoding:
            tell("files read as Windows-1252, since they are not UTF-8 (--encoding overrides that)")
        # Escaping, and looking for the escapes, finds the line of a bad byte; a strict decoder reads ahead of it.
        errors = "strict" if chosen.startswith(("utf-16", "utf-32")) else "surrogateescape"
        with io.TextIOWrapper(open_bytes(path), chosen, errors) as file:
            number = 1
            for line in iter(lambda: file.readline(longest), ""):
                if not line.isascii() and ESCAPED_BYTE.search(line):
                    raise ToolkitError(f"{path}, line {number}: not valid {chosen}. Mend it, or give its --encoding.")
                number += line.endswith("\n")
                yield line.removeprefix("\ufeff")  # not only on the first line: files get concatenated
    except LookupError as error:
        raise ToolkitError(f"--encoding {encoding} is unknown. Examples: utf-8, utf-16, cp1252, shift_jis.") from error
    except UnicodeError as error:
        raise ToolkitError(f"{path} is not valid {chosen}: {error}. Mend it, or give its --encoding.") from error
    except UNREADABLE as error:
        raise ToolkitError(f"Could not read {path}: {error}.") from error


def _wide_encoding(head: bytes) -> str | None:
    """The encoding that a byte-order mark names, or UTF-16 if every other byte is mostly zero."""
    for mark, encoding in BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return encoding
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 and min(even, odd) <= len(head) / 50:
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def _detect_encoding(path: Path) -> str:
    """Decided by the first block that is not plain ASCII."""
    with open_bytes(path) as file:
        block = file.read(1 << 20)
        if encoding := _wide_encoding(block[:4096]):
            return encoding
        while block and block.isascii():
            block = file.read(1 << 20)
        block += file.read(1 << 16)
        at_end = not file.read(1)
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(block, final=at_end)
    bad = len(ESCAPED_BYTE.findall(text))
    good = len(text) - len(text.encode("ascii", "ignore")) - bad
    # Western text has an accented letter here and there. Whole words of high bytes are some other script.
    in_runs = sum(map(len, re.findall(rb"[\x80-\xff]{4,}", block))) if bad else 0
    return "cp1252" if bad > 4 * good and in_runs < bad / 4 else "utf-8"
