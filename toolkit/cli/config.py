"""The settings in a `--config` file."""

import difflib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from toolkit.base.console import note
from toolkit.base.errors import ToolkitError
from toolkit.base.run_files import MARKER
from toolkit.checkpoint.migrate import migrate_config
from toolkit.settings.fields import describe
from toolkit.settings.run import Settings

MOST_VALUES = 1_000_000  # with its aliases written out


def own_folder(path: Path, values: dict[str, Any]) -> dict[str, str]:
    """A run's `config.json` means the run beside it, also in a folder that has been moved or copied."""
    named = values.get("output_dir")
    if path.name != "config.json" or not (path.parent / MARKER).exists() or not isinstance(named, str):
        return {}
    if Path(named).expanduser().resolve() == path.parent.resolve():
        return {}
    if values.get("overwrite"):
        raise ToolkitError(f"{path} names the folder {named}, not its own. Say which to overwrite with --output-dir.")
    note(f"{path} names the folder {named}, but its own is used (--output-dir overrides that).")
    return {"output_dir": str(path.parent)}


def read_config(path: Path, cls: type[Settings]) -> dict[str, Any]:
    try:
        raw = path.read_bytes()  # both parsers work out byte-order marks and UTF-16 from bytes
        entries = _json_entries(raw) if path.suffix.lower() == ".json" else _yaml_entries(raw)
    except OSError as error:
        raise ToolkitError(f"Could not read --config {path}: {error.strerror}.") from error
    except (ValueError, yaml.YAMLError) as error:
        raise ToolkitError(f"--config {path} is not valid: {' '.join(str(error).split())}") from error
    except RecursionError as error:
        raise ToolkitError(f"--config {path} is nested too deeply. Give each setting a value or a list.") from error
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
            raise ToolkitError(f"--config {path} has the unknown setting {name!r}.{suggestion(name, known)}")
    return values


def _json_entries(raw: bytes) -> list[tuple[str, Any]] | None:
    values = json.loads(raw)
    if not isinstance(values, dict):
        return None
    return [(key, values[key]) for key, _ in json.loads(raw, object_pairs_hook=list)]


def _yaml_entries(raw: bytes) -> list[tuple[str, Any]] | None:
    """Numbers and dates stay as they were typed, as a flag's do: YAML would read 1.10 as 1.1, and 010 as 8."""
    loader = yaml.SafeLoader(raw)
    root = loader.get_single_node()
    if not isinstance(root, yaml.MappingNode):
        return None if root else []
    if _size(root, {}) > MOST_VALUES:
        raise ValueError(f"its aliases come to over {MOST_VALUES:,} values. Write the settings out.")
    for _, value in root.value:
        for node in value.value if isinstance(value, yaml.SequenceNode) else [value]:
            if node.tag.endswith((":int", ":float", ":timestamp")):
                node.tag = "tag:yaml.org,2002:str"
    return [(str(key.value), loader.construct_object(value, deep=True)) for key, value in root.value]


def _size(node: yaml.Node, known: dict[yaml.Node, int]) -> int:
    if isinstance(node, yaml.ScalarNode):
        return 1
    if node not in known:
        parts = node.value if isinstance(node, yaml.SequenceNode) else [part for pair in node.value for part in pair]
        known[node] = 1 + sum(_size(part, known) for part in parts)
    return known[node]


def suggestion(name: str, known: Iterable[str]) -> str:
    return "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, list(known), n=1))
