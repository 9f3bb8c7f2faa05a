"""The exception for mistakes that a user can fix, and functions that help to word it."""

import importlib.util
import os
import re


class ToolkitError(Exception):
    """The toolkit refused to do something. The message names the cause and the remedy."""


def require_extra(module: str, package: str, purpose: str) -> None:
    """Raise an error that says how to install an optional dependency, if it is missing."""
    if importlib.util.find_spec(module) is None:
        raise ToolkitError(f"{purpose} needs {package}. Install it with: pip install {package}")


def require_local(what: str, path: str | os.PathLike[str]) -> None:
    """Refuse a URL, which would otherwise become a local folder with a name such as `s3:`."""
    if re.match(r"[A-Za-z][\w+.-]+:/", os.fspath(path)):  # pathlib turns "://" into ":/".
        raise ToolkitError(f"{what} {path} is a URL. Give a path on this machine, such as that of a mounted bucket.")


def require_if_path(option: str, name: str) -> None:
    """Refuse the name of a model or a template if it can only be a path, and nothing is there."""
    is_path = name.startswith(("/", ".", "~")) or name.endswith((".jinja", ".j2", ".txt"))
    is_path |= name.rstrip("/").count("/") > 1 and "://" not in name  # A Hub id has at most one slash.
    if is_path and not os.path.exists(os.path.expanduser(name)):
        raise ToolkitError(f"Could not load {option} {name}: there is no such file or folder.")


def first_line(error: BaseException) -> str:
    """Return the first line of a library's error, to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an error means that memory ran out. On a CPU or MPS, that is a plain RuntimeError."""
    worded = any(words in str(error) for words in ("can't allocate memory", "out of memory", "std::bad_alloc"))
    named = type(error).__name__ == "OutOfMemoryError" or isinstance(error, MemoryError)
    return named or (isinstance(error, RuntimeError) and worded)
