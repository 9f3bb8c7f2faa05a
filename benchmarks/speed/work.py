"""The recipes' commands that are measured, and the model and examples that each one trains with."""

import importlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import transformers

import toolkit as tk

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
Examples = list[dict[str, Any]]
ADAMW = "--no-pretrained --optimizer adamw --epochs 1 --data {data}/sotu --model {folder}"


class Inputs(NamedTuple):
    """What a recipe gives to its `Run`."""

    model: Any
    train: Any
    objective: Any
    settings: Any
    tokenizer: Any


@dataclass(frozen=True)
class Work:
    """A recipe and its flags. `steps_per_turn` suits a CPU. `config` is an architecture to train from scratch."""

    recipe: str
    flags: str
    steps_per_turn: int
    config: tuple[str, dict[str, int]] | None = None

    def run(self, data: Path, folder: Path, *flags: str) -> None:
        """Run the recipe's command, with further `flags`. `folder` keeps the cache between commands."""
        if self.config and not (folder / "config.json").exists():
            transformers.AutoConfig.for_model(self.config[0], **self.config[1]).save_pretrained(folder)
        if self.recipe == "preference" and not (folder / "pairs.json").exists():  # The reference scores every pair.
            pairs = json.loads((data / "preference/dpo_en_demo.json").read_bytes())
            (folder / "pairs.json").write_text(json.dumps(pairs[:24]))
        recipe = importlib.import_module(f"toolkit.recipes.{self.recipe}")
        own = [flag.format(data=data, folder=folder) for flag in self.flags.split()]
        recipe.main(tk.parse_settings(recipe.Settings, [*own, "--cache-dir", str(folder / "cache"), *flags]))

    def inputs(self, data: Path, folder: Path, precision: str) -> Inputs:
        """Run the recipe only as far as its `Run`."""

        class Reached(Exception):
            pass

        def stop(*given: Any, tokenizer: Any, **_: Any) -> None:
            raise Reached(Inputs._make([*given, tokenizer]))

        folder.mkdir(parents=True, exist_ok=True)
        try:
            with mock.patch("toolkit.cli.job.Run", stop):
                self.run(data, folder, "--precision", precision, "--output-dir", str(folder / "unused"))
        except Reached as reached:
            return reached.args[0]
        raise RuntimeError(f"{self.recipe} did not start a run.")


def _decoder(kind: str, layers: int, width: int, heads: int, **more: int) -> tuple[str, dict[str, int]]:
    shape = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": 3 * width}
    return kind, shape | {"num_attention_heads": heads, "num_key_value_heads": 2} | more


WORK = {
    "pretrain-tiny": Work("pretrain", "--data {data}/sotu", 6),
    "pretrain-32k": Work(
        "pretrain", f"{ADAMW} --vocab-size 32000 --batch-size 8 --max-length 256", 2, _decoder("qwen2", 4, 192, 4)
    ),
    "pretrain-long": Work(
        "pretrain", f"{ADAMW} --vocab-size 8192 --batch-size 4 --max-length 512", 1, _decoder("llama", 6, 384, 6)
    ),
    "sft": Work("finetune", "--data {data}/gsm8k/train.jsonl --batch-size 8", 1),
    "lora": Work("finetune", "--data {data}/alpaca/alpaca_en_demo.json --batch-size 8 --lora-rank 16", 1),
    "dpo": Work("preference", "--data {folder}/pairs.json --batch-size 2 --max-length 512", 1),
    "classify": Work("classify", "--data {data}/banking77/train.csv", 3),
}


def text_rows(data: list[str], vocabulary: int, length: int) -> dict[str, Examples]:
    """Return full rows to train on and to score. Without `data`, the text is Python's standard library."""
    train, held_out = tk.load_corpora(tk.RecipeSettings(data=data))
    tokenizer = tk.train_bpe(train, vocabulary)

    def rows(corpus: Any) -> Examples:
        ids = tk.tokenize(corpus, tokenizer).ids
        whole = ids[: len(ids) // length * length].reshape(-1, length)
        return [{"input_ids": row, "labels": row} for row in whole.tolist()]

    return {"train": rows(train), "valid": rows(next(iter(held_out.values())))[::2]}
