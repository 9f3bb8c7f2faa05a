"""All that the toolkit knows of earlier releases: what they implied becomes explicit settings.

The settings of those releases have no `held_out_by`. Their checkpoints number the rules that they followed:

1. Equal inputs fall on one side of the held-out split. A checkpoint with no number followed this rule.
2. Inputs that differ only in spacing also fall on one side. LoRA trains the embeddings of untrained stop tokens.
3. Pretraining has `--init`, which is in the settings from then on.
"""

import re
from collections.abc import Container
from pathlib import Path
from typing import Any

Values = dict[str, Any]

# What an earlier run needs so that it reads the same examples and takes the same steps.
IMPLIED = {
    "allow_overlap": True,
    "ignore_columns": ["*"],
    "cosine": True,
    "detects_rerankers": False,
    "keeps_towers": False,
    "splits_as_exported": False,
    "standardize": False,
    "strict_labels": False,
    "strict_images": False,
    "strict_prompts": False,
    "drop_reasoning": True,
    "reward_timeout": 0,
    "allow_unknown_tokens": True,
}


def migrate_config(config: Values, known: Container[str]) -> Values:
    """Return the entries of a `--config` file in today's terms. A new run that they start gets today's rules."""
    config = dict(config)
    is_of_a_pretraining_run = {"objective", "shuffle_buffer", "max_skipped"} <= config.keys()
    if is_of_a_pretraining_run and "init" in known:
        config.setdefault("init", "stock")
    verdict = None if "verdict_column" in known else config.pop("verdict_column", None)
    if verdict:
        config["where"] = [f"{verdict}=true"]
    return config


def migrate_run(saved: Values, command: Values, about: Values) -> Values:
    """Return the settings under which a saved run goes on as it began.

    `command` comes from the run's checkpoint, and `about` from its `about.json`.
    """
    is_pretraining = "shuffle_buffer" in saved
    if is_pretraining:
        saved = {"init": "stock"} | saved
    if saved.get("lora_rank"):
        saved = {"adapts_towers": True} | saved
    if "held_out_by" in saved:
        return saved
    rules = command.get("rules", 1)
    implied: Values = {
        "held_out_by": "text" if rules == 1 else "words",
        "trains_stop_tokens": rules != 1,
        "folders_have_splits": not is_pretraining,
    }
    if "group_size" in saved:  # a GRPO run
        implied["last_reply"] = "drop"
    if "query_prompt" in saved:  # an embedding run
        implied |= {"matches": "all", "max_negatives": 1_000_000}
    if "image_column" in saved:
        implied["label_folder"] = "outer"
    verdict = re.search(r"records left out since '(.+?)' marks them as bad", str(about.get("events")))
    if verdict:
        implied["where"] = [f"{verdict[1]}=true"]
    return IMPLIED | implied | {name: value for name, value in saved.items() if name != "verdict_column"}


def migrate_identity(identity: Values) -> Values:
    """Return a checkpoint's identity settings. An earlier preference run has no `loss`, and goes on only as DPO."""
    is_preference_run = "reference_model" in identity and "group_size" not in identity
    return {"loss": "dpo"} | identity if is_preference_run else identity


def migrate_loop(loop: Values, processes: int) -> Values:
    """Return the position of a loop on the helpers. Earlier releases counted the batches of one process.

    Such a position has no `noise_seed`, so its passes go on drawing from each process's saved generators.
    """
    loop = loop | {"processes": processes, "order_length": 16, "layout": dict(loop["layout"] or {})}
    accumulation = loop["layout"].pop("accumulation", 1)
    if loop["layout"]:
        loop["layout"]["number of batches per update"] = accumulation * processes
    loop["windows"] = -(-loop.pop("batches") // accumulation)
    return loop


def migrate_marker(marks: dict[str, Any], marker: Path) -> dict[str, Any]:
    """Return a marker's entries, with a digest for each output. Earlier releases listed some outputs without one.

    They wrote the marker last, so a file that is newer than the marker has been edited, and gets an empty digest.
    """
    from toolkit.base.fingerprint import file_fingerprint  # which imports torch

    if "format" in marks or not marker.exists():
        return marks | {"format": 2}

    def digest(path: Path) -> str:
        return file_fingerprint(path) if path.stat().st_mtime <= marker.stat().st_mtime else ""

    def listed(folder: Path, names: list[str]) -> list[list[str]]:
        return [[name, digest(folder / name)] for name in names if (folder / name).is_file()]

    exports = {name: listed(marker.parent, [name]) for name in ("results.json", "predictions.jsonl")}
    if "table" in marks:
        exports["predictions.jsonl"].append(["predictions.csv", marks.pop("table")])
    exports["model"] = listed(marker.parent / "model", marks.pop("exported", []))
    return marks | {"format": 2, "exports": exports | marks.get("exports", {})}
