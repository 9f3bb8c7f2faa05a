"""Runs a command: reads its flags and `--config` file, and checks its paths. Nothing heavy is imported for that.

tyro (1.0) cannot take argparse's place: it refuses `--compile` and `--no-compile` for a switch that may be unset, and
`--push-to-hub` without a name, and takes `--data a b` or `--data a --data b`, but not both.
"""

import argparse
import difflib
import io
import json
import os
import shlex
import sys
import time
import typing
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import MISSING
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import yaml

from toolkit.base.console import is_main_process, say
from toolkit.base.errors import ToolkitError, require_if_path
from toolkit.base.run_folder import MARKER, require_checkpoint
from toolkit.checkpoint.migrate import migrate_config
from toolkit.checkpoint.saved_settings import is_export_of, read_run, saved_values
from toolkit.cli.help import grouped_flags, placeholder
from toolkit.data.files import require_source
from toolkit.distributed.processes import leave_process_group
from toolkit.settings.fields import default_of, describe, flag, with_flags, without_none
from toolkit.settings.recipe import FinetuneSettings, RecipeSettings
from toolkit.settings.run import Settings

S = TypeVar("S", bound=Settings)
PIPELINES = {  # For each objective of pretraining, the pipeline that loads the model, and an input to try.
    "causal": ("text-generation", '"The", max_new_tokens=40'),
    "mlm": ("fill-mask", '"The " + pipe.tokenizer.mask_token'),
}
MAX_CONFIG_VALUES = 1_000_000  # A few lines of YAML aliases can expand to billions of values.


def run_command(main: Callable[[S], object], cls: type[S]) -> None:
    """Read the command line into the `Settings` class `cls`, and call `main(settings)`.

    The docstring of the script opens its `--help`. A wrong flag or path is reported before `main` is called. Any
    `ToolkitError` ends the script with one message and exit status 1.
    """
    with _exit_with_a_message():
        settings = parse_settings(cls, description=sys.modules[main.__module__].__doc__)
        _check_paths(settings)
        results = main(settings)
        if isinstance(results, dict) and "steps_trained" in results:
            _say_how_to_use(settings)
    leave_process_group()


def check_command(cls: type[Settings]) -> None:
    """Answer `--help`, or end the script at a wrong flag or path. Call it before a script's slow imports."""
    with _exit_with_a_message():
        _read_flags(cls, sys.argv[1:], sys.modules[cls.__module__].__doc__)
        with redirect_stdout(io.StringIO()):  # `run_command` will say which settings come from a saved run.
            _check_paths(parse_settings(cls))


@contextmanager
def _exit_with_a_message() -> Iterator[None]:
    try:
        yield
    except ToolkitError as error:
        if not is_main_process():
            time.sleep(5)  # If the main process has the same error, it prints it and the launcher ends this process.
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        if is_main_process():
            print("Interrupted. The same command without --overwrite resumes from the last save.", file=sys.stderr)
        sys.exit(130)


def _check_paths(settings: Settings) -> None:
    """Refuse a path that the command will need and cannot use, without waiting for torch to be imported."""
    folder = Path(os.path.expanduser(settings.output_dir)).absolute()
    given = settings.given()  # A script may create the files that its defaults name.
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    only_reads = given.get("preview") or given.get("prepare_only")
    if not only_reads and not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise ToolkitError(f"Could not write to --output-dir {folder}: {nearest} is not a writable folder.")
    if settings.from_checkpoint and not (folder / MARKER).exists():  # A branch that has begun no longer needs it.
        require_checkpoint(settings.from_checkpoint)
    if not isinstance(settings, RecipeSettings):
        return

    for name in ["predict"] if given.get("predict") else ["data", "eval_data"]:
        for source in given[name] if isinstance(given.get(name), list) else ():
            require_source(source)
    for_training = () if settings.eval_only else ("teacher", "reference_model")
    for name in ("model", "tokenizer", "chat_template", *for_training):
        require_if_path(flag(name), str(given.get(name)))


def _say_how_to_use(settings: Settings) -> None:
    """Print where a finished run's report is, and a command that uses its model."""
    folder = Path(settings.output_dir).expanduser()
    say(f"\nThe report is {folder / 'report.html'}")
    if not (folder / "model").is_dir():
        return
    if isinstance(settings, FinetuneSettings):
        command = ["python", sys.argv[0], "--output-dir", str(folder), "--predict", "FILE"]
    elif (objective := getattr(settings, "objective", None)) in PIPELINES:
        task, arguments = PIPELINES[objective]
        load = f'import transformers; pipe = transformers.pipeline("{task}", {json.dumps(str(folder / "model"))})'
        command = ["python", "-c", f"{load}; print(pipe({arguments}))"]
    else:
        return
    say(f"To use the model, run:\n  {shlex.join(command)}")


def parse_settings(cls: type[S], arguments: Sequence[str] | None = None, description: str | None = None) -> S:
    """Return the settings that a list of `arguments` gives, by default those of the command line.

    A setting without a flag comes from `--config FILE`, then from any saved run, and then from its default.
    """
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
    parsed, unknown = _parser(cls, description or "").parse_known_args([_dashed(word) for word in words])
    if unknown:
        name = unknown[0].partition("=")[0]
        advice = _suggestion(name, map(flag, with_flags(cls))) or " The launcher's own flags go before the script."
        raise ToolkitError(f"Unknown argument {name}.{advice} See --help.")
    flags = vars(parsed)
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


def _parser(cls: type[Settings], description: str) -> argparse.ArgumentParser:
    has_example = "\n    " in description
    parser = Parser(
        usage=argparse.SUPPRESS if has_example else "accelerate launch %(prog)s [flags]",
        description=description,
        formatter_class=partial(argparse.RawDescriptionHelpFormatter, max_help_position=32),
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
        add_help=False,
    )
    hints = {name: hint for name, (hint, _) in describe(cls).items()}
    for heading, texts in grouped_flags(cls, description).items():
        group = parser.add_argument_group(heading)
        for name, text in texts.items():
            _add_flag(group, name, hints[name], text.replace("%", "%%"))
    for name in hints.keys() & cls.UNUSED:  # The settings explain why they refuse these.
        _add_flag(parser, name, hints[name], argparse.SUPPRESS)
    group = parser.add_argument_group("General")
    group.add_argument("--config", metavar="FILE", help="Read settings from YAML or JSON, such as a run's config.json.")
    group.add_argument("-h", "--help", action="help", help="Show this help and exit.")
    return parser


def _add_flag(group: Any, name: str, hint: Any, text: str) -> None:
    options: dict[str, Any] = {"metavar": placeholder(name, hint)}
    origin = typing.get_origin(without_none(hint))
    if without_none(hint) is bool:
        options = {"action": argparse.BooleanOptionalAction}
    elif hint == str | bool:
        options |= {"nargs": "?", "const": True}
    elif origin in (list, tuple):
        options |= {"nargs": "*" if origin is list else "+", "action": "extend"}
    group.add_argument(flag(name), dest=name, help=text, **options)
    if hint == str | bool:
        group.add_argument(flag(f"no_{name}"), dest=name, action="store_false")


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
        entries = _json_entries(raw) if path.suffix.lower() == ".json" else _yaml_entries(raw)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise ToolkitError(f"Could not read --config {path}: {' '.join(str(error).split())}") from error
    if entries is None:
        raise ToolkitError(f"--config {path} must map names to values, such as `batch_size: 32`.")
    values = {}
    for key, value in entries:
        name = key.strip().replace("-", "_")
        if name in values:
            raise ToolkitError(f"--config {path} sets {name} twice. Remove one.")
        values[name] = value
    known = describe(cls)
    values.pop("_defaults", None)  # which `dataclasses.asdict` includes
    values = migrate_config(values, known)
    for name in values:
        if name not in known:
            raise ToolkitError(f"--config {path} has the unknown setting {name!r}.{_suggestion(name, known)}")
    return values


def _json_entries(raw: bytes) -> list[tuple[str, Any]] | None:
    """Return a JSON object's entries, including any key that it repeats."""
    values = json.loads(raw)
    if not isinstance(values, dict):
        return None
    return [(key, values[key]) for key, _ in json.loads(raw, object_pairs_hook=list)]


def _yaml_entries(raw: bytes) -> list[tuple[str, Any]] | None:
    """Return a YAML mapping's entries. Numbers and dates stay text, since YAML reads 1.10 as 1.1 and 010 as 8."""
    loader = yaml.SafeLoader(raw)
    root = loader.get_single_node()
    if not isinstance(root, yaml.MappingNode):
        return None if root else []
    _limit_aliases(root)
    for _, value in root.value:
        for node in value.value if isinstance(value, yaml.SequenceNode) else [value]:
            if node.tag.endswith((":int", ":float", ":timestamp")):
                node.tag = "tag:yaml.org,2002:str"
    return [(str(key.value), loader.construct_object(value, deep=True)) for key, value in root.value]


def _limit_aliases(root: yaml.Node) -> None:
    """Refuse a document that would be huge or endless with its aliases written out."""
    nodes = [root]
    for node in nodes:
        if isinstance(node, yaml.SequenceNode):
            nodes.extend(node.value)
        elif isinstance(node, yaml.MappingNode):
            nodes.extend(part for pair in node.value for part in pair)
        if len(nodes) > MAX_CONFIG_VALUES:
            raise ValueError(f"it has aliases that come to over {MAX_CONFIG_VALUES:,} values. Write the settings out.")


def _suggestion(name: str, known: Iterable[str]) -> str:
    return "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, list(known), n=1))
