"""Accelerate's trackers, started for one run."""

from pathlib import Path
from typing import Any

from accelerate.tracking import LOGGER_TYPE_TO_CLASS, GeneralTracker, get_available_trackers

from toolkit.errors import ToolkitError
from toolkit.settings import Settings, values_of


def require_trackers(names: list[str]) -> None:
    """Accelerate passes over a tracker that is not installed; a run would then log nowhere."""
    for name in names:
        if name not in LOGGER_TYPE_TO_CLASS:
            raise ToolkitError(f"--log-with {name} is unknown. Choose from {', '.join(LOGGER_TYPE_TO_CLASS)}.")
        if name not in map(str, get_available_trackers()):
            raise ToolkitError(f"--log-with {name} needs a package that is not installed: pip install {name}")


def start_trackers(settings: Settings, run_folder: Path, steps_done: int) -> list[GeneralTracker]:
    values = values_of(settings, "identity", "schedule", "free")
    config = {name: value if isinstance(value, int | float | str) else str(value) for name, value in values.items()}
    trackers = []
    for name in dict.fromkeys(settings.log_with):
        kind = LOGGER_TYPE_TO_CLASS[name]
        folder = [str(run_folder / "trackers")] if kind.requires_logging_directory else []
        # TensorBoard then hides what a killed run logged past its checkpoint.
        options: dict[str, Any] = {"purge_step": steps_done + 1} if name == "tensorboard" else {}
        tracker = kind(run_folder.resolve().name, *folder, **options)
        tracker.start()
        if not (steps_done and name == "tensorboard"):  # where each config would show as a run of its own
            tracker.store_init_configuration(config)
        trackers.append(tracker)
    return trackers
