"""Copy a recipe, check that a script's result does not depend on its layout, or report on runs."""

import argparse
import sys
from collections.abc import Sequence
from importlib import metadata

from toolkit.base.console import printable
from toolkit.base.errors import ToolkitError
from toolkit.cli import check, copy, report
from toolkit.cli.flags import Parser


def main(words: Sequence[str] | None = None) -> None:
    parser = Parser(prog="toolkit", description=__doc__)
    installed = next(iter(metadata.distributions(name="accelerate-toolkit")), None)
    parser.add_argument("--version", action="version", version=installed.version if installed else "not installed")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, module in {"copy": copy, "check": check, "report": report}.items():
        about = module.__doc__ or ""
        subparser = commands.add_parser(
            name, help=about.splitlines()[0], description=about, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        module.add_arguments(subparser)
        subparser.set_defaults(run=module.run)
    try:
        given = vars(parser.parse_args(words))
        command = given.pop("run", parser.print_help)
        command(**given)
    except ToolkitError as error:
        sys.exit(f"Error: {printable(str(error))}")
    except KeyboardInterrupt:
        sys.exit(130)
