"""Make an editable copy of a recipe.

An existing file is never overwritten.
"""

import argparse
import os
from importlib import resources
from pathlib import Path

from toolkit.base.console import say
from toolkit.base.errors import ToolkitError


def recipes() -> dict[str, Path]:
    """Return the shipped recipes by name."""
    folder = Path(str(resources.files("toolkit.recipes")))
    return {path.stem: path for path in sorted(folder.glob("[!_]*.py"))}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help=f"One of {', '.join(recipes())}.")
    parser.add_argument(
        "path", metavar="PATH", nargs="?", default=".", help="File or folder. Default: the current folder."
    )


def run(recipe: str, path: str) -> None:
    source = recipes().get(Path(recipe).stem.lower())
    if source is None:
        raise ToolkitError(f"There is no recipe {recipe!r}. Choose from {', '.join(recipes())}.")
    copy = Path(os.path.expanduser(path))
    if copy.is_dir() or path.endswith(("/", os.sep)):
        copy /= source.name
    try:
        copy.parent.mkdir(parents=True, exist_ok=True)
        with copy.open("xb") as file:
            file.write(source.read_bytes())
    except OSError as error:
        raise ToolkitError(f"Could not write {copy}: {error.strerror}.") from error
    say(f"Wrote {copy}. Give it an output_dir of its own. After editing it, test it with `toolkit check`.")
