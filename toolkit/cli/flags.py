"""Reads settings from flags and a `--config` file. Nothing heavy is imported, so mistakes are reported at once.

tyro (1.0) cannot take argparse's place: it refuses `--compile` and `--no-compile` for a switch that may be unset, and
`--push-to-hub` without a name, and takes `--data a b` or `--data a --data b`, but not both.
"""

import argparse
import json
import sys
import time
import typing
from collections.abc import Callable, Sequence
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar

import yaml

from toolkit.base.console import is_main_process
from toolkit.base.errors import ToolkitError
from toolkit.base.run_files import MARKER
from toolkit.checkpoint.migrate import migrate_config
from toolkit.checkpoint.saved_settings import is_export_of, read_run, saved_values
from toolkit.distributed.processes import leave_process_group
from toolkit.settings.fields import default_of, describe, flag, with_flags, without_none
from toolkit.settings.run import Settings

S = TypeVar("S", bound=Settings)


def run_command(main: Callable[[S], object], cls: type[S]) -> None:
    """Call `main` with the command line's settings. A user's mistake ends with one message and exit status 1."""
    try:
        main(parse_settings(cls, description=sys.modules[main.__module__].__doc__))
    except ToolkitError as error:
        if not is_main_process():
            time.sleep(5)  # If the main process has the same error, it prints it and the launcher ends this process.
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        if is_main_process():
            print("Interrupted. The same command without --overwrite resumes from the last save.", file=sys.stderr)
        sys.exit(130)
    finally:
        if sys.exception() is None:
            leave_process_group()


def parse_settings(cls: type[S], arguments: Sequence[str] | None = None, description: str | None = None) -> S:
    """Read the flags. What they leave out comes from `--config FILE`, then any saved run, then the defaults."""
    flags = _read_flags(cls, sys.argv[1:] if arguments is None else arguments, description)
    config = _config_values(cls, Path(flags.pop("config")).expanduser(), flags) if "config" in flags else {}
    given = _with_one_length(config) | _with_one_length(flags)
    given |= saved_values(cls, given)
    for name in describe(cls):
        if default_of(cls, name) is MISSING and name not in given:
            raise ToolkitError(f"{flag(name)} is required. See --help.")
    return cls(**given)


def _with_one_length(values: dict[str, Any]) -> dict[str, Any]:
    """Make a length in steps replace an inherited length in epochs, and the other way round."""
    if values.get("steps") is None and values.get("epochs") is None:
        return values
    return {"steps": None, "epochs": None} | values


def _read_flags(cls: type[Settings], words: Sequence[str], description: str | None) -> dict[str, Any]:
    flags = vars(_parser(cls, description).parse_args([_dashed(word) for word in words]))
    # The word "none" unsets an optional setting, which a flag could not otherwise take back from a saved run.
    for name, (hint, _) in describe(cls).items():
        is_optional = type(None) in typing.get_args(hint) and "none" not in typing.get_args(without_none(hint))
        if is_optional and flags.get(name) == "none":
            flags[name] = None
    return flags


class Parser(argparse.ArgumentParser):
    """Raises a `ToolkitError` where argparse would print its usage and exit."""

    def error(self, message: str) -> NoReturn:
        raise ToolkitError(f"{message}. See --help.")


def _parser(cls: type[Settings], description: str | None) -> argparse.ArgumentParser:
    parser = Parser(
        usage="%(prog)s [--config FILE] [flags]",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("--config", metavar="FILE", help="YAML or JSON settings, such as a run's config.json.")
    defaults = {item.name: item.default for item in fields(cls)}
    for name, (hint, about) in with_flags(cls).items():
        is_switch_or_name = hint == str | bool
        hint = without_none(hint)
        text = about["help"]
        origin = typing.get_origin(hint)
        options: dict[str, Any] = {"metavar": {int: "N", float: "X"}.get(hint, "VALUE")}
        if hint is bool:
            options = {"action": argparse.BooleanOptionalAction}
        elif is_switch_or_name:
            options = {"nargs": "?", "const": True, "metavar": "NAME"}
        elif origin in (list, tuple):
            options |= {"nargs": "*" if origin is list else "+", "action": "extend"}
        elif origin is Literal:
            options["metavar"] = "|".join(map(str, typing.get_args(hint)))
        if defaults[name] is not False and defaults[name] not in (None, MISSING, ""):
            text += f" Default: {defaults[name]}."
        parser.add_argument(flag(name), dest=name, help=text.replace("%", "%%"), **options)
        if is_switch_or_name:
            parser.add_argument(flag(f"no_{name}"), dest=name, action="store_false")
    return parser


def _dashed(word: str) -> str:
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word


def _config_values(cls: type[Settings], path: Path, flags: dict[str, Any]) -> dict[str, Any]:
    """Return the settings in a `--config` file. A run's own `config.json` stands for the run beside it."""
    values = _read_config(path, cls)
    folder = path.parent
    if path.name != "config.json":
        return values

    # To score or predict, that means the run's trained model, wherever the results go.
    uses_own_model = "model" not in flags or is_export_of(folder, flags["model"])
    if (flags.get("eval_only") or flags.get("predict")) and uses_own_model and read_run(folder, if_begun=True):
        own = {"output_dir": str(folder)}
        return own | saved_values(cls, flags | own)

    # The run's folder may have been moved or copied since it wrote its `output_dir`.
    named = values.get("output_dir")
    has_moved = isinstance(named, str) and Path(named).expanduser().resolve() != folder.resolve()
    if has_moved and (folder / MARKER).exists() and "output_dir" not in flags:
        if (values | flags).get("overwrite"):
            raise ToolkitError(f"{path} names the folder {named}, not its own. Choose one with --output-dir.")
        values["output_dir"] = str(folder)
    return values


def _read_config(path: Path, cls: type[Settings]) -> dict[str, Any]:
    try:
        raw = path.read_bytes()  # Given bytes, both parsers handle byte-order marks and UTF-16.
        entries = json.loads(raw) if path.suffix.lower() == ".json" else _read_yaml(raw)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise ToolkitError(f"Could not read --config {path}: {' '.join(str(error).split())}") from error
    if not isinstance(entries, dict):
        raise ToolkitError(f"--config {path} must map names to values, such as `batch_size: 32`.")
    values = {str(name).replace("-", "_"): value for name, value in entries.items()}
    known = describe(cls)
    values.pop("_defaults", None)  # which `dataclasses.asdict` includes
    values = migrate_config(values, known)
    for name in values:
        if name not in known:
            raise ToolkitError(f"--config {path} has the unknown setting {name!r}. See --help.")
    return values


def _read_yaml(raw: bytes) -> Any:
    """Return a YAML mapping. Numbers and dates stay text, since YAML reads 1.10 as 1.1 and 010 as 8."""
    if any(isinstance(token, yaml.AliasToken) for token in yaml.scan(raw)):  # A few can expand to billions of values.
        raise ValueError("it has aliases. Write the settings out.")
    loader = yaml.SafeLoader(raw)
    root = loader.get_single_node()
    if not isinstance(root, yaml.MappingNode):
        return None
    if len({str(key.value).replace("-", "_") for key, _ in root.value}) < len(root.value):
        raise ValueError("it gives a setting twice.")
    for _, value in root.value:
        for node in value.value if isinstance(value, yaml.SequenceNode) else [value]:
            if node.tag.endswith((":int", ":float", ":timestamp")):
                node.tag = "tag:yaml.org,2002:str"
    return loader.construct_document(root)
