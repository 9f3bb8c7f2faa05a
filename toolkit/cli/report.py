"""Summarise runs, and write one HTML page of their curves.

A run may still be going. Several are ranked by their score, beside the settings that differ, and overlaid.
"""

import argparse
from pathlib import Path

from toolkit.base.console import say
from toolkit.base.errors import ToolkitError
from toolkit.reporting import page
from toolkit.reporting.saved_run import SavedRun

OF_SEVERAL = "comparison.html"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", metavar="RUN", nargs="+", help="A run's folder: its --output-dir.")
    where = f"Default: {page.FILE} in the run's folder or, for several, {OF_SEVERAL} in this one."
    parser.add_argument("-o", "--output", metavar="FILE", type=Path, help=f"The page. {where}")
    parser.add_argument("--by", metavar="SCORE", help="What to rank by. Default: the first run's --best-metric.")


def run(folders: list[str], output: Path | None, by: str | None = None) -> None:
    try:
        runs = [SavedRun(folder) for folder in dict.fromkeys(map(Path, folders))]
        table = [[" ".join(cell.split()) for cell in row] for row in page.ranking(runs, by)]
    except OSError as error:
        raise ToolkitError(f"Could not read {error.filename}: {error.strerror}.") from error
    if len(runs) > 1:
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        say("".join("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in table))
    for saved in runs:
        say(str(saved.path))
        for label, text in saved.summary().items():
            say(f"  {label:15}" + text.replace("\n", "\n" + " " * 17))
        say("")
    path = output.expanduser() if output else runs[0].path / page.FILE if len(runs) == 1 else Path(OF_SEVERAL)
    path = path / page.FILE if path.is_dir() else path
    try:
        page.write_page(runs, path, by)
    except ToolkitError as error:
        raise ToolkitError(f"{error} Name another file with --output.") from error
    say(f"Wrote {path}")
