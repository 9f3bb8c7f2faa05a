"""Summarise runs, and write one HTML page of their curves.

A run may still be going. Several runs are ranked by score, with the settings that differ, and share their charts.
"""

import argparse
from pathlib import Path

from toolkit.base.console import say
from toolkit.base.errors import ToolkitError
from toolkit.reporting.report import REPORT, SavedRun, ranking, write_page

COMPARISON = "comparison.html"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", metavar="RUN", nargs="+", help="A run's --output-dir.")
    default = f"Default: {REPORT} in the run's folder, or ./{COMPARISON} for several runs."
    parser.add_argument("-o", "--output", metavar="FILE", type=Path, help=f"File to write. {default}")
    parser.add_argument("--by", metavar="SCORE", help="Score to rank by. Default: the first run's --best-metric.")


def run(folders: list[str], output: Path | None, by: str | None = None) -> None:
    path = (output or Path(folders[0] if len(folders) == 1 else COMPARISON)).expanduser()
    if path.is_dir():
        path /= REPORT
    try:
        runs = [SavedRun(folder) for folder in folders]
        table = [[" ".join(cell.split()) for cell in row] for row in ranking(runs, by)]
        write_page(runs, path, by)
    except (OSError, ValueError) as error:
        raise ToolkitError(f"Could not make the report: {error}.") from error
    if len(runs) > 1:
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        say("".join("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in table))
    for saved in runs:
        say(str(saved.path))
        for label, text in saved.summary().items():
            say(f"  {label:15}" + text.replace("\n", "\n" + " " * 17))
        say("")
    say(f"Wrote {path}")
