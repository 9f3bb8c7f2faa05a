"""The `README.md` of an export: its scores, data and settings, in the form that the Hub shows."""

import os
import re
from pathlib import Path
from typing import Any

import yaml

from toolkit.base import atomic
from toolkit.base.run_files import CARD
from toolkit.checkpoint.saved_settings import read_object
from toolkit.reporting.metrics_log import shown_scores
from toolkit.reporting.saved_run import SavedRun

ABOUT_THE_MACHINE = ("output_dir", "cache_dir")


def write_card(export: Path, run: SavedRun, step: int) -> None:
    """Describe the files in `export`, which hold the weights of `step`. Local files are named without their folders."""
    settings = {name: value for name, value in run.settings.items() if name not in ABOUT_THE_MACHINE}
    settings, lines, events = _without_folders([settings, run.journal.lines, run.journal.events], _folders(settings))
    total = run.journal.total_steps or step
    parts = [f"---\n{_yaml(_metadata(export, run.settings))}---", f"# {_code(run.name)}"]
    parts.append(f"The weights of step {step:,} of {total:,}. {_loading(export)}")
    scores = shown_scores(run.scores)
    if scores and run.results.get("step") == step:
        rows = "".join(f"\n| {_code(name, in_table=True)} | {value} |" for name, value in scores.items())
        parts += ["## Scores", f"| On {run.scores['eval_examples']:,} examples | Score |\n|---|---|{rows}"]
    data = {"trained on": settings.get("data"), "size": lines.get("Data")}
    data |= {"scored on": settings.get("eval_data"), "dropped or altered": events}
    parts += ["## Data", _block({name: value for name, value in data.items() if value})]
    training = {label.lower(): text for label, text in lines.items() if label != "Data"}
    parts += ["## Training", _block(training | ({"versions": run.results["versions"]} if run.results else {}))]
    parts += ["## Settings", _block({name: value for name, value in settings.items() if value not in (None, [], "")})]
    text = atomic.sealed("\n\n".join(parts) + "\n\n", "Once this card is edited, exports leave it as it is.")
    atomic.write_text(export / CARD, text)


def _metadata(export: Path, settings: dict[str, Any]) -> dict[str, Any]:
    libraries = {"adapter_config.json": "peft", "config.json": "transformers"}
    data = settings.get("data")
    found = {
        "library_name": next((name for file, name in libraries.items() if (export / file).exists()), None),
        "base_model": hub_id(settings.get("model")) if settings.get("pretrained", True) else None,
        "datasets": list(filter(None, map(hub_id, data))) if isinstance(data, list) else None,
        "tags": ["accelerate-toolkit"],
    }
    return {name: value for name, value in found.items() if value}


def hub_id(name: Any) -> str | None:
    found = re.fullmatch(r"(\w[\w.-]*/[\w.-]+)([:@#].*)?", str(name), re.ASCII)
    return found[1] if found and not os.path.exists(found[1]) else None


def _loading(export: Path) -> str:
    if (export / "adapter_config.json").exists():
        return "They are an adapter, which peft loads on top of its base."
    classes = read_object(export / "config.json").get("architectures")
    if classes:
        return f"Load them with {_code(f'{classes[0]}.from_pretrained')}."
    return "Load them into the model that was trained, with `safetensors.torch.load_file` and `load_state_dict`."


def _folders(settings: dict[str, Any]) -> list[str]:
    """Return the folders of the local paths among the settings, in each spelling, longest first."""
    found = set()
    for value in (item for given in settings.values() for item in (given if isinstance(given, list) else [given])):
        folder = os.path.dirname(str(value).rstrip("/"))
        path = Path(os.path.expanduser(folder))
        if path.name and not hub_id(value) and os.path.isdir(Path(*path.parts[: 1 + path.is_absolute()])):
            found |= {folder, str(path), os.path.abspath(path), os.path.realpath(path)}
    return sorted(found, key=len, reverse=True)


def _without_folders(value: Any, folders: list[str]) -> Any:
    if isinstance(value, dict):
        return {_without_folders(key, folders): _without_folders(item, folders) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_folders(item, folders) for item in value]
    for folder in folders if isinstance(value, str) else ():
        value = re.sub(rf"(?<![\w/.-]){re.escape(folder)}/", "", value)
    return value


def _yaml(values: dict[str, Any]) -> str:
    return yaml.safe_dump(values, allow_unicode=True, sort_keys=False, width=120)


def _block(values: dict[str, Any]) -> str:
    text = _yaml(values)
    fence = _fence(text, at_least=3)
    return f"{fence}yaml\n{text}{fence}"


def _code(text: str, *, in_table: bool = False) -> str:
    """Inline code, in which Markdown and HTML are only text."""
    fence = _fence(text, at_least=1)
    text = " ".join(text.replace("|", "\\|" if in_table else "|").split())
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _fence(text: str, at_least: int) -> str:
    return "`" * max([at_least, *(len(run) + 1 for run in re.findall("`+", text))])
