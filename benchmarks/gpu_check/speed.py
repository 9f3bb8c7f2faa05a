"""One contender's speed and memory on one piece of work. Weights and tokens are random, which changes neither."""

import gc
import random
import tempfile
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean
from typing import Any

import torch
import transformers
from accelerate.state import AcceleratorState

import toolkit as tk
from benchmarks.gpu_check.correctness import counting_compiled_calls
from benchmarks.speed import peers
from benchmarks.speed.command import DEVICE
from benchmarks.speed.trial import peak_bytes
from benchmarks.speed.work import Examples
from toolkit.data.padding import IGNORED, pad
from toolkit.models.blocks import blocks_of
from toolkit.models.flops import Flops, synchronised_time
from toolkit.models.lora import keep_trainable_layout, nf4_options
from toolkit.run.sizing import GPU_TOKENS_PER_PASS

PRETRAINING_TOKENS = 4 * GPU_TOKENS_PER_PASS  # in a step
PLANNED_STEPS = 100_000  # of the toolkit's run, which is left after the timed ones
TRAINERS_OWN_BATCH = 8
BATCHES = 200  # of so many, Trainer's sampler groups 50 at a time, as `peers.arranged` expects
SMALL_VOCABULARY = 32_768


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
    quantized: bool = False
    steps: int = 6  # to warm up, and as many again that are timed

    @staticmethod
    def named(name: str, toy: bool) -> "Work":
        preset = tk.PRESETS.get(name.removeprefix("pretrain-"))
        if preset:
            heads = preset.width // preset.head_size
            shape = preset.layers, preset.width, heads, heads, preset.head_size, preset.vocab_size
            work = Work(*shape, preset.max_length, PRETRAINING_TOKENS // preset.max_length)
        else:  # the shape of Qwen3-0.6B
            work = Work(28, 1024, 16, 8, 128, 151_936, 1024, 32, True, 16 * ("lora" in name), name == "qlora")
        return Work(2, 64, 2, 1, 32, 256, 32, 4, work.uneven, work.lora_rank, work.quantized, 2) if toy else work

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
        if self.quantized:
            with tempfile.TemporaryDirectory() as folder:
                model.save_pretrained(folder)
                del model
                model = transformers.Qwen3ForCausalLM.from_pretrained(folder, **nf4_options(tk.create_accelerator()))
            keep_trainable_layout(model)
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


def measure(folder: Path, work: str, contender: str, precision: str, toy: bool, compile: bool) -> Iterator[Any]:
    """Blocks share their kernels, so a model of two layers compiles them while the other parts run."""
    chosen = Work.named(work, toy)
    examples = chosen.examples()
    train = _with_toolkit if contender == "toolkit" else _with_trainer
    options: dict[str, Any] = {"precision": precision, "compile": compile} | (
        {} if contender == "toolkit" else {"tuned": contender == "tuned"}
    )
    if compile and contender != "trainer":
        with suppress(torch.OutOfMemoryError, tk.ToolkitError):  # the others may have taken the memory
            small = replace(chosen, layers=2, vocabulary=min(chosen.vocabulary, SMALL_VOCABULARY), steps=1)
            train(folder / "warm-up", small, small.model(), small.examples(), lambda *_: None, **options)
        AcceleratorState._reset_state(reset_partial_state=True)
        gc.collect()
        if DEVICE.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
    yield None

    model = chosen.model()
    if DEVICE.type == "cuda":  # a quantised model was whole at first
        torch.cuda.reset_peak_memory_stats()
    steps = []
    flops = Flops.of(model, mean(len(example["input_ids"]) for example in examples))

    def after_step(tokens: int, targets: float) -> None:
        steps.append((synchronised_time(DEVICE), tokens, targets))

    about = train(folder / "timed", chosen, model, examples, after_step, **options)
    times, tokens, targets = zip(*steps[chosen.steps - 1 :], strict=True)
    seconds = times[-1] - times[0]
    yield about | {
        "tokens_per_second": sum(tokens[1:]) / seconds,
        "flops_per_second": flops(sum(tokens[1:]), sum(targets[1:])) / seconds,
        "peak_mib": peak_bytes() / 2**20,
    }


def _with_toolkit(
    folder: Path, work: Work, model: Any, examples: Examples, after_step: Callable[[int, float], None], **options: Any
) -> dict[str, Any]:
    if not work.uneven:  # as --packing apart gives them. Each is one document, since Trainer keeps none apart
        examples = [example | {"position_ids": torch.arange(work.length)} for example in examples]
    settings = tk.Settings(output_dir=str(folder), batch_size=work.batch_size, steps=PLANNED_STEPS, **options)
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


def _with_trainer(
    folder: Path,
    work: Work,
    model: Any,
    examples: Examples,
    after_step: Callable[[int, float], None],
    *,
    precision: str,
    compile: bool,
    tuned: bool,
) -> dict[str, Any]:
    """Tuned, it has the toolkit's micro-batch size, compiled blocks and loss, and batches grouped by length.

    The timed batches are those that warm it up, so that none brings a new shape to plan or compile for.
    """
    micro_batch_size = work.micro_batch_size if tuned else min(work.batch_size, TRAINERS_OWN_BATCH)
    if tuned and compile:
        for block in blocks_of(model):
            block.compile(dynamic=work.uneven)
        inner = model.get_base_model() if work.lora_rank else model
        inner.loss_function = torch.compile(inner.loss_function, dynamic=work.uneven)
    arguments = transformers.TrainingArguments(
        output_dir=str(folder),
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

    ordered = 2 * peers.arranged(
        examples, work.batch_size, [work.steps], {"grouped"} if tuned and work.uneven else set()
    )
    trainer = transformers.Trainer(model, arguments, collate, ordered)
    peers.count_steps(trainer, after_step)
    trainer.train()
    return {"micro_batch_size": micro_batch_size}
