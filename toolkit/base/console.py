"""Lines and notes for the user, which are printed once however many processes run."""

import os
import re
import sys
from functools import cache

from tqdm.auto import tqdm


def is_main_process() -> bool:
    """Return whether this is rank 0. It works before an Accelerator exists, and does not import torch."""
    return os.environ.get("RANK", "0") == "0"


def in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


def interruption() -> KeyboardInterrupt:
    """Return the error for work that stopped cleanly. A notebook shows it without a traceback."""
    error = KeyboardInterrupt()
    if in_notebook():
        vars(error)["_render_traceback_"] = lambda: ["Interrupted."]
    return error


def say(line: str) -> None:
    """Print a line on the main process, above any progress bar."""
    if is_main_process():
        tqdm.write(printable(line), file=sys.stdout)
        sys.stdout.flush()


def note(line: str) -> None:
    """Tell the user that something was dropped, skipped or not honoured."""
    if is_main_process():
        tqdm.write(f"Note: {printable(line)}", file=sys.stderr)


@cache
def note_once(line: str) -> None:
    """Print a note only the first time, for something that may happen at every step."""
    note(line)


def printable(text: str) -> str:
    """Escape the control characters in a user's or a model's text, so that a terminal does not act on them."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)
