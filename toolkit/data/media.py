"""Files that a table refers to, such as images and audio: named by a path, or stored in a cell as on the Hub.

An example holds a file as a dict of JSON values, which `find_file` makes and `open_file` opens. A stored file travels
inside that dict, so it lasts exactly as long as the cached example does.
"""

import base64
import errno
import io
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from toolkit.base.fingerprint import file_fingerprint, fingerprint

LOCATION = "_location"  # This entry of a file is its absolute path or a data URL. The data's digest leaves it out.
DATA_URL = re.compile(r"data:[^,]*;base64,")
LONGEST_PATH = 4096


class Stored(str):
    """A cell that holds a file's `content`. As text, it is the file's name and the beginning of its digest."""

    content: bytes

    @classmethod
    def of(cls, content: bytes, name: str | None = None) -> "Stored":
        cell = cls(f"{name or 'file'}#{xxhash.xxh3_128_hexdigest(content)[:16]}")
        cell.content = content
        return cell

    @classmethod
    def of_image(cls, image: Any) -> "Stored":
        """Store a Pillow image upright and without loss. TIFF holds the modes that PNG does not, such as CMYK."""
        from PIL import ImageOps

        kind = "PNG" if image.mode in ("1", "L", "LA", "P", "RGB", "RGBA") else "TIFF"
        ImageOps.exif_transpose(image).save(file := io.BytesIO(), kind, compress_level=1)
        return cls.of(file.getvalue(), "image")


def find_file(where: str, cell: Any) -> dict[str, str]:
    """Return the `name`, `digest` and location of the file in a cell of the record at `where`, or raise `OSError`."""
    name = path_in(cell)
    if name is None:
        location = "data:;base64," + base64.b64encode(cell.content).decode() if isinstance(cell, Stored) else cell
        with open_file({LOCATION: location}) as stream:
            digest = xxhash.xxh3_128_hexdigest(stream.read())
        return {
            "name": cell if isinstance(cell, Stored) else f"file#{digest[:16]}",
            "digest": digest,
            LOCATION: location,
        }
    if re.match(r"https?://", name):
        raise OSError(errno.EINVAL, "URLs are not downloaded", name)
    if "\0" in name or len(name) > LONGEST_PATH:  # The cell holds bare bytes or base64.
        raise OSError(errno.EINVAL, 'it is not a path, a data URL or {"bytes": ...}', ascii(name[:20]))
    path = locate(where, name)
    return {"name": name, "digest": file_fingerprint(path), LOCATION: str(path.absolute())}


def open_file(file: Mapping[str, str]) -> BinaryIO:
    """Open one of `Encoder.files` as a seekable binary stream."""
    location = file[LOCATION]
    prefix = DATA_URL.match(location)
    if not prefix:
        return open(location, "rb")
    try:
        return io.BytesIO(base64.b64decode(location[prefix.end() :]))
    except ValueError as error:
        raise OSError(errno.EINVAL, "it is not valid base64", location[:40]) from error


def path_in(cell: Any) -> str | None:
    """Return the path that a cell gives, or None if the cell holds the file itself."""
    if isinstance(cell, Stored) or (isinstance(cell, str) and DATA_URL.match(cell)):
        return None
    return str(cell.get("path") or cell if isinstance(cell, Mapping) else cell)


def locate(where: str, name: str) -> Path:
    """Find a file: beside its table, from the working directory, or in `train/`, `images/` or `clips/` near it."""
    given = os.path.expanduser(name.strip())
    table = Path(re.sub(r", (line|row|record) \d+$", "", where))
    folder = table.parent
    places = [folder / given, folder / given.replace("\\", "/"), Path(given)]
    places += [folder / inner / given for inner in (table.name.partition(".")[0], "images", "clips")]
    return next(filter(os.path.isfile, places), places[0])


def files_key(paths: Iterable[Path]) -> str:
    """Return a key that changes if a file is moved, replaced or edited."""
    key = ""
    for path in paths:
        stat = path.stat() if os.path.isfile(path) else None
        key = fingerprint(key, str(path.absolute()), stat and (stat.st_size, stat.st_mtime_ns))
    return key
