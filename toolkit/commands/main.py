"""Copy a recipe, check that a script's result does not depend on its layout, or report on runs."""

import argparse
import sys
from collections.abc import Sequence

from toolkit.command_line import Parser
from toolkit.commands import check, copy, report
from toolkit.console import printable
from toolkit.errors import ToolkitError


def main(words: Sequence[str] | None = None) -> None:
    parser = Parser(prog="toolkit", description=__doc__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, module in {"copy": copy, "check": check, "report": report}.items():
        about = module.__doc__ or ""
        own = commands.add_parser(
            name, help=about.splitlines()[0], description=about, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        module.add_arguments(own)
        own.set_defaults(run=module.run)
    try:
        given = vars(parser.parse_args(words))
        given.pop("run", parser.print_help)(**given)
    except ToolkitError as error:
        sys.exit(f"Error: {printable(str(error))}")
    except KeyboardInterrupt:
        sys.exit(130)
