"""What one process of many does on the host, by simulation: for each step, for a stream, and at launch.

    python -m benchmarks.host_time FOLDER_OF_TEXTS

Every process has 8 rows of 1,024 tokens in a step, so the batch grows with their number. Nothing is sent.
"""

import argparse
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from torch.utils.data import Subset

import toolkit as tk
from benchmarks.speed.command import machine, print_head, print_row
from toolkit.data.order import step_examples
from toolkit.data.stream import Share
from toolkit.data.tokens import Splitter, join
from toolkit.run import resume
from toolkit.run.batches import Batcher
from toolkit.run.sizing import GPU_PASS_COST

ROWS = 8
LENGTH = 1024
IN_MEMORY = 100_000  # examples of 128 tokens


def milliseconds(work: Callable[[], Any], repeats: int = 5) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return 1e3 * median(times)


def step(data: Any, processes: int) -> None:
    batcher = Batcher(tk.CausalLM(), ROWS, 0, processes, pass_cost=GPU_PASS_COST[0])
    batcher.window(data, step_examples(1, len(data), ROWS * processes, 0), 0)


def identify(data: list[Any], processes: int) -> None:
    accelerator: Any = SimpleNamespace(process_index=0, num_processes=processes)
    with patch.object(resume, "on_all", lambda _, work: [work()]):
        resume.agreed_fingerprint(accelerator, data, "data")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("texts", type=Path)
    texts = [path.read_text(encoding="utf-8") for path in sorted(parser.parse_args().texts.glob("*.txt"))]
    pieces: Any = [{"text": text[at : at + 4000]} for text in texts * 2 for at in range(0, len(text), 4000)]
    corpus, _ = tk.load_corpora(tk.RecipeSettings(data=pieces, eval_data=pieces[:1]))
    tokenizer = tk.train_bpe(corpus, 4096)
    rows: Any = tk.CausalRows(tk.tokenize(corpus, tokenizer), LENGTH)
    documents = list(corpus.read(Counter()))
    splitter = Splitter(tokenizer, masked=False)
    whole = splitter.part(documents, Counter())
    examples = [{"input_ids": list(range(start, start + 128))} for start in range(IN_MEMORY)]

    def tokenise(processes: int) -> None:
        splitter.part(Share(0, processes).of(documents), Counter())
        join([whole])

    columns = ["A step", "A step, reading every row", "Tokenising for a step", "Identifying, at launch"]
    print_head(f"{machine('fp32')}. In milliseconds", ["Processes", *columns])
    for processes in (1, 8, 64, 512):
        steps = len(rows) / (ROWS * processes)
        figures = [milliseconds(partial(step, data, processes)) for data in (rows, Subset(rows, range(len(rows))))]
        figures += [milliseconds(partial(tokenise, processes), 3) / steps]
        figures += [milliseconds(partial(identify, examples, processes), 1)]
        print_row(processes, *(f"{figure:,.1f}" for figure in figures))


if __name__ == "__main__":
    main()
