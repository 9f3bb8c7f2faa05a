"""What the speed benchmarks' commands share."""

import argparse
import platform
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

import torch

from toolkit.distributed.launcher import usable_cores
from toolkit.precision import choose_precision

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="A folder that holds the data sets that work.py names.")
    parser.add_argument("--results", type=Path, default=Path("runs/speed"), help="A folder for caches and results.")
    parser.add_argument(
        "--precision",
        choices=["fp32", "bf16", "fp16"],
        default=choose_precision("auto", DEVICE.type),
        help="For every contender. Default: bf16 where it runs in hardware.",
    )
    return parser


def machine(precision: str) -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    cpu = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
    cpu = f"{usable_cores()} cores of {cpu} ({torch.backends.cpu.get_cpu_capability()})"
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("torch", "transformers", "trl"))
    return f"{torch.cuda.get_device_name() if DEVICE.type == 'cuda' else cpu}, {precision}; {versions}"


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_head(title: str, columns: Iterable[str]) -> None:
    names = list(columns)
    print(f"\n{title}\n")
    print_row(*names)
    print("|---" * len(names) + "|")
