"""Trainer and TRL's trainers, with their defaults or with flags, on the toolkit's batches."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
from transformers.trainer_pt_utils import get_length_grouped_indices

from benchmarks.speed.work import Examples
from toolkit.data.order import step_examples
from toolkit.models.blocks import blocks_of

INPUTS = "inputs.pt"  # the file that has the model and the examples
SEED = 0
REBALANCE_SEED = 42  # which Trainer leaves as it is, whatever its own
FLAGS = {
    "malloc": "glibc keeps freed memory, and oneDNN few kernels, as under the toolkit",
    "compile": "torch_compile=True",
    "blocks": "each transformer block is compiled in place, before the trainer gets the model",
    "microN": "micro-batches of N, with gradient accumulation",
    "rebalance": "train_sampling_strategy='batch_rebalance', which sorts each batch into uneven micro-batches",
    "grouped": "the batches of train_sampling_strategy='group_by_length', which are not the other contenders'",
    "flat": "each micro-batch is packed into one row, with no padding",
    "keep": "gradient_checkpointing=False, for TRL",
    "ahead": "precompute_ref_log_probs=True, for TRL's DPO, whose steps then leave out the reference",
}


def for_peer(example: dict[str, Any]) -> dict[str, Any]:
    """Return a recipe's example as a peer takes it. Packed documents are joined, which spares the peer a mask."""
    if "chosen" in example:
        ids = {side: [*map(int, example[side]["input_ids"])] for side in ("chosen", "rejected")}
        start = min(np.flatnonzero(np.array(example[side]["labels"]) >= 0)[0] for side in ids)
        return {"prompt_ids": ids["chosen"][:start]} | {f"{side}_ids": row[start:] for side, row in ids.items()}
    row = {"input_ids": [*map(int, example["input_ids"])]}
    if "label" in example:
        return row | {"label": example["label"]}
    return row | {"labels": [*map(int, example.get("labels", example["input_ids"]))]}


def arranged(examples: Examples, batch_size: int, turns: list[int], flags: set[str]) -> Examples:
    """The examples for turns of so many steps, in the order in which the sampler has to find them."""
    if "grouped" in flags:
        # The sampler sorts up to 50 batches at a time, so a few in a row are all long. A turn's are spread over them,
        # and each turn is shifted, since a batch that came before would find its kernels and its memory ready.
        lengths = [len(example["input_ids"]) for example in examples]
        order = get_length_grouped_indices(lengths, batch_size, generator=torch.Generator().manual_seed(SEED))
        shifts = [0.25, *((turn + 0.5) / len(turns[1:]) for turn in range(len(turns[1:])))]  # The first is the warm-up.
        shares = [(n + shift) / count for shift, count in zip(shifts, turns, strict=True) for n in range(count)]
        together = min(50, len(examples) // (4 * batch_size))
        batches = [together + int(together * share) for share in shares]
        places = [place for n in batches for place in order[n * batch_size : (n + 1) * batch_size]]
    else:
        steps = range(1, sum(turns) + 1)
        places = [place for step in steps for place in step_examples(step, len(examples), batch_size, SEED)]
    if "rebalance" in flags:  # which always shuffles
        shuffle = torch.randperm(len(places), generator=torch.Generator().manual_seed(REBALANCE_SEED))
        places = [places[index] for index in shuffle.argsort().tolist()]
    return [examples[place] for place in places]


def trainer_for(
    peer: str, flags: set[str], model: Any, examples: Examples, tokenizer: Any, batch_size: int, **options: Any
) -> Any:
    """Return the peer's trainer. `options` are training arguments."""
    micro = next((int(flag.removeprefix("micro")) for flag in flags if flag.startswith("micro")), batch_size)
    options |= {"per_device_train_batch_size": micro, "gradient_accumulation_steps": batch_size // micro}
    options |= {"train_sampling_strategy": "batch_rebalance" if "rebalance" in flags else "sequential"}
    options |= {"seed": SEED, "use_cpu": not torch.cuda.is_available(), "torch_compile": "compile" in flags}
    options |= {"save_strategy": "no", "disable_tqdm": True}
    if "blocks" in flags:
        is_ragged = len({len(example.get("input_ids") or example["chosen_ids"]) for example in examples}) > 1
        for block in blocks_of(model):
            block.compile(dynamic=is_ragged)

    if peer == "trl":
        import datasets
        import trl

        class DPOTrainer(trl.DPOTrainer):
            def _prepare_dataset(self, dataset: Any, *_: Any, **__: Any) -> Any:
                return dataset  # The pairs are tokenised already.

        options |= {"padding_free": True, "max_length": None} if "flat" in flags else {}
        options |= {"gradient_checkpointing": False} if "keep" in flags else {}
        given = {"train_dataset": datasets.Dataset.from_list(examples), "processing_class": tokenizer}
        if "chosen_ids" in examples[0]:
            return DPOTrainer(model, args=trl.DPOConfig(precompute_ref_log_probs="ahead" in flags, **options), **given)
        return trl.SFTTrainer(model, trl.SFTConfig(**options), **given)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    padding = transformers.DataCollatorWithPadding if "label" in examples[0] else transformers.DataCollatorForSeq2Seq
    collator = transformers.DataCollatorWithFlattening() if "flat" in flags else padding(tokenizer)
    return transformers.Trainer(model, transformers.TrainingArguments(**options), collator, examples)


def count_steps(trainer: Any, after_step: Callable[[int, int], None]) -> None:
    """`after_step` gets each step's real tokens and targets, as the sampler and the collator made them."""
    seen = []
    training_step = trainer.training_step

    def counted(model: Any, batch: Any, *rest: Any) -> Any:
        tokens = batch["attention_mask"].sum() if "attention_mask" in batch else batch["input_ids"].numel()
        labels = batch["labels"] if "labels" in batch else batch["completion_mask"] * 100 - 100
        seen.append((tokens, (labels[:, 1:] != -100).sum() if labels.ndim == 2 else len(labels)))
        return training_step(model, batch, *rest)

    class Counter(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            after_step(*(int(sum(column)) for column in zip(*seen, strict=True)))
            seen.clear()

    trainer.training_step = counted
    trainer.add_callback(Counter())
