"""All that the toolkit knows of earlier releases: what they implied becomes explicit settings.

The settings of those releases have no `held_out_by`. Their checkpoints number the rules that they followed:

1. Equal inputs fall on one side of the held-out split. A checkpoint with no number followed this rule.
2. So do inputs that differ in spacing. With LoRA, the embeddings of untrained stop tokens train.
3. Pretraining has `--init`, which is in the settings from then on.
"""

from collections.abc import Container
from typing import Any


def migrate_config(config: dict[str, Any], known: Container[str]) -> dict[str, Any]:
    """Return the entries of a `--config` file in today's terms. They may start a new run, which gets today's rules."""
    is_whole_pretraining_config = {"objective", "shuffle_buffer", "max_skipped"} <= config.keys()
    return {"init": "stock"} | config if is_whole_pretraining_config and "init" in known else config


def migrate_run(saved: dict[str, Any], command: dict[str, Any]) -> dict[str, Any]:
    """Return the settings under which a saved run goes on as it began. `command` comes from its checkpoint."""
    if "held_out_by" in saved:
        return saved
    is_pretraining = "shuffle_buffer" in saved
    is_first = command.get("rules", 1) == 1
    implied = {
        "held_out_by": "text" if is_first else "words",
        "trains_stop_tokens": not is_first,
        "folders_have_splits": not is_pretraining,
        "keeps_towers": False,
        "ignore_columns": ["*"],
        "allow_overlap": True,
        "standardize": False,
        "strict_labels": False,
        "label_folder": "outer",
    }
    return implied | ({"init": "stock"} if is_pretraining else {}) | saved
