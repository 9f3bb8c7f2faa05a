"""From bytes to lines of text. Every reader of text comes through here."""

import codecs
import io
import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path

import chardet

from toolkit.base.errors import ToolkitError
from toolkit.data.compression import open_bytes
from toolkit.data.records import LONGEST_TEXT

BLOCK_BYTES = 1 << 16
SEARCHED_BLOCKS = 256
WIDE = ("utf-16", "utf-32")
ESCAPED_BYTE = re.compile("[\udc80-\udcff]")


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
