"""One contender's speed and memory on one piece of work. Weights and tokens are random, which changes neither."""

import random
import resource
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

import torch
import transformers
from transformers.trainer_pt_utils import get_length_grouped_indices

import toolkit as tk
from benchmarks.gpu_check.correctness import counting_compiled_calls
from toolkit.data.order import step_examples
from toolkit.data.padding import IGNORED, pad
from toolkit.models.blocks import base_of, blocks_of
from toolkit.models.flops import Flops, synchronised_time
from toolkit.run.sizing import GPU_TOKENS_PER_PASS

PRETRAINING_TOKENS = 4 * GPU_TOKENS_PER_PASS  # in a step
PLANNED_STEPS = 100_000  # of the toolkit's run, which is left after the timed ones
TRAINERS_OWN_BATCH = 8
BATCHES = 200
SORTED_BATCHES = 50  # Trainer's sampler sorts this many batches at a time by length.
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
Examples = list[dict[str, Any]]
AfterStep = Callable[[int, float], None]  # It takes the step's real tokens and its targets.


@dataclass(frozen=True)
class Work:
    """A Qwen3. `length` is that of every row or, if they are `uneven`, the most."""

    layers: int
    width: int
    heads: int
    key_heads: int
    head_size: int
    vocabulary: int
    length: int
    batch_size: int
    uneven: bool = False
    lora_rank: int = 0
    steps: int = 6  # to warm up, and as many again that are timed

    @staticmethod
    def named(name: str, toy: bool) -> "Work":
        preset = tk.PRESETS.get(name.removeprefix("pretrain-"))
        if preset:
            heads = preset.width // preset.head_size
            shape = preset.layers, preset.width, heads, heads, preset.head_size, preset.vocab_size
            work = Work(*shape, preset.max_length, PRETRAINING_TOKENS // preset.max_length)
        else:  # the shape of Qwen3-0.6B
            work = Work(28, 1024, 16, 8, 128, 151_936, 1024, 32, True, 16 * (name == "lora"))
        return Work(2, 64, 2, 1, 32, 256, 32, 4, work.uneven, work.lora_rank, 2) if toy else work

    @property
    def micro_batch_size(self) -> int:
        return min(self.batch_size, GPU_TOKENS_PER_PASS // self.length)

    def model(self) -> Any:
        torch.manual_seed(0)
        shape = {"num_hidden_layers": self.layers, "hidden_size": self.width, "intermediate_size": 3 * self.width}
        shape |= {"num_attention_heads": self.heads, "num_key_value_heads": self.key_heads, "head_dim": self.head_size}
        config = transformers.Qwen3Config(
            vocab_size=self.vocabulary, tie_word_embeddings=True, use_cache=False, **shape
        )
        with DEVICE:
            model = transformers.Qwen3ForCausalLM(config)
        if not self.lora_rank:
            return model
        import peft

        return peft.get_peft_model(
            model, peft.LoraConfig(task_type="CAUSAL_LM", r=self.lora_rank, target_modules="all-linear")
        )

    def examples(self) -> Examples:
        """Uneven lengths are log-normal around a quarter of the most, and the first third of each is its prompt."""
        draw = random.Random(0)
        examples = []
        tokens = torch.randint(
            self.vocabulary, (BATCHES * self.batch_size + self.length,), generator=torch.manual_seed(0)
        )
        for start in range(BATCHES * self.batch_size):
            length = round(draw.lognormvariate(0, 0.6) * self.length / 4) if self.uneven else self.length
            ids = tokens[start : start + min(self.length, max(4, length))]
            labels = ids.clone()
            labels[: len(ids) // 3 * self.uneven] = IGNORED
            examples.append({"input_ids": ids, "labels": labels})
        return examples


def peak_bytes() -> int:
    if DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated()
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure(folder: Path, work: str, contender: str, precision: str, toy: bool, compile: bool) -> dict[str, Any]:
    """At toy size no kernel is built, since that would take most of the time."""
    chosen = Work.named(work, toy)
    examples = chosen.examples()
    model = chosen.model()
    steps = []
    flops = Flops.of(model, mean(len(example["input_ids"]) for example in examples))

    def after_step(tokens: int, targets: float) -> None:
        steps.append((synchronised_time(DEVICE), tokens, targets))

    if contender == "toolkit":
        about = _with_toolkit(folder, chosen, model, examples, after_step, precision, compile and not toy)
    else:
        if contender == "tuned" and compile:
            _compile_blocks_and_loss(model, dynamic=chosen.uneven, backend="eager" if toy else "inductor")
        about = _with_trainer(folder, chosen, model, examples, after_step, precision, tuned=contender == "tuned")
    times, tokens, targets = zip(*steps[chosen.steps - 1 :], strict=True)
    seconds = times[-1] - times[0]
    return about | {
        "tokens_per_second": sum(tokens[1:]) / seconds,
        "flops_per_second": flops(sum(tokens[1:]), sum(targets[1:])) / seconds,
        "peak_mib": peak_bytes() / 2**20,
    }


def _with_toolkit(
    folder: Path, work: Work, model: Any, examples: Examples, after_step: AfterStep, precision: Any, compile: bool
) -> dict[str, Any]:
    if not work.uneven:  # as --packing apart gives them. Each is one document, since Trainer keeps none apart
        examples = [example | {"position_ids": torch.arange(work.length)} for example in examples]
    settings = tk.Settings(output_dir=str(folder / "run"), steps=PLANNED_STEPS, precision=precision, compile=compile)
    settings.batch_size = work.batch_size
    settings.micro_batch_size = work.micro_batch_size
    run = tk.Run(model, examples, tk.CausalLM(), settings)
    compiled_calls = [0]
    for batch in run:
        with counting_compiled_calls(compiled_calls) if run.steps_done == 0 else nullcontext():
            scores = run.step(batch)
        after_step(batch.tokens, scores.count)
        if run.steps_done == 2 * work.steps:
            break
    return {"micro_batch_size": run.settings.micro_batch_size, "compiled_calls_in_a_step": compiled_calls[-1]}


def _compile_blocks_and_loss(model: Any, **options: Any) -> None:
    for block in blocks_of(model):
        block.compile(**options)
    base_of(model).loss_function = torch.compile(base_of(model).loss_function, **options)


def _batches(examples: Examples, work: Work, grouped: bool) -> list[Examples]:
    """Return the toolkit's first batches or, if `grouped`, ones of every length from `group_by_length`'s sampler."""
    size = work.batch_size
    if grouped:
        lengths = [len(example["input_ids"]) for example in examples]
        order = get_length_grouped_indices(lengths, size, SORTED_BATCHES, torch.manual_seed(0))
        numbers = [int(SORTED_BATCHES * (1 + (step + 0.5) / work.steps)) for step in range(work.steps)]
        batches = [order[number * size : (number + 1) * size] for number in numbers]
    else:
        batches = [step_examples(step + 1, len(examples), size, 0) for step in range(work.steps)]
    return [[examples[place] for place in batch] for batch in batches]


def _with_trainer(
    folder: Path, work: Work, model: Any, examples: Examples, after_step: AfterStep, precision: str, *, tuned: bool
) -> dict[str, Any]:
    """Tuned, it has the toolkit's micro-batch size, fused AdamW, and batches grouped by length.

    The timed batches are those that warm it up, so that none brings a new shape to plan or compile for.
    """
    micro_batch_size = work.micro_batch_size if tuned else min(work.batch_size, TRAINERS_OWN_BATCH)
    arguments = transformers.TrainingArguments(
        output_dir=str(folder / "run"),
        max_steps=2 * work.steps,
        per_device_train_batch_size=micro_batch_size,
        gradient_accumulation_steps=work.batch_size // micro_batch_size,
        bf16=precision == "bf16",
        fp16=precision == "fp16",
        use_cpu=DEVICE.type == "cpu",
        train_sampling_strategy="sequential",
        remove_unused_columns=False,
        save_strategy="no",
        report_to=[],
        **{"optim": "adamw_torch_fused", "logging_nan_inf_filter": False} if tuned else {},
    )

    def collate(rows: Examples) -> dict[str, torch.Tensor]:
        batch = {name: pad((row[name] for row in rows), fill) for name, fill in (("input_ids", 0), ("labels", IGNORED))}
        masks = (torch.ones_like(row["input_ids"]) for row in rows)
        return batch | ({"attention_mask": pad(masks, 0)} if work.uneven else {})

    batches = 2 * _batches(examples, work, grouped=tuned and work.uneven)
    tokens = [sum(len(row["input_ids"]) for row in batch) for batch in batches]
    targets = [sum(int((row["labels"][1:] != IGNORED).sum()) for row in batch) for batch in batches]

    class Counter(transformers.TrainerCallback):
        def on_step_end(self, _arguments: Any, state: Any, *_: Any, **__: Any) -> None:
            after_step(tokens[state.global_step - 1], targets[state.global_step - 1])

    rows = [row for batch in batches for row in batch]
    transformers.Trainer(model, arguments, collate, rows, callbacks=[Counter()]).train()
    return {"micro_batch_size": micro_batch_size}
