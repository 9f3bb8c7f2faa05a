"""What the user sees: lines and notes, printed once however many processes run."""

import os
import re
import sys
from functools import cache

from tqdm.auto import tqdm

# The user's own text is quoted, and is passed over where it begins with a flag.
FLAG = re.compile(r"(?<![^\s(])--(?P<no>no-)?(?P<name>[a-z][a-z0-9-]*)(?![\w/-])( (?P<number>\d+(\.\d+)?)(?![\w-]))?")


def is_main_process() -> bool:
    """Works before any Accelerator exists, and without importing torch."""
    return os.environ.get("RANK", "0") == "0"


def in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


def for_the_reader(message: str) -> str:
    """In a notebook, `--max-length 64` becomes `max_length=64`: there, settings are arguments."""

    def as_argument(flag: re.Match[str]) -> str:
        name = flag["name"].replace("-", "_")
        if flag["no"]:
            return f"`{name}=False`"
        return f"`{name}={flag['number']}`" if flag["number"] else f"`{name}`"

    return FLAG.sub(as_argument, message) if in_notebook() else message


def interruption() -> KeyboardInterrupt:
    """For work that stopped in good order, where a notebook's traceback would look like a failure."""
    error = KeyboardInterrupt()
    if in_notebook():
        vars(error)["_render_traceback_"] = lambda: ["Interrupted."]
    return error


def say(line: str) -> None:
    if is_main_process():
        tqdm.write(printable(line), file=sys.stdout)
        sys.stdout.flush()


def note(line: str) -> None:
    """Tell the user about something dropped, skipped or not honoured."""
    if is_main_process():
        tqdm.write(f"Note: {printable(for_the_reader(line))}", file=sys.stderr)


@cache
def note_once(line: str) -> None:
    """For what may recur at every step. As with Python's warnings, a process says it once."""
    note(line)


def printable(text: str) -> str:
    """A user's or a model's text, with nothing left in it that a terminal would act on."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)
