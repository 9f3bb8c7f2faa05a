"""QLoRA on a random model of Qwen3-8B's shape within the memory of a 24 GB card, with the peak of each stage."""

import json
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import safetensors.torch
import tokenizers
import torch
import transformers

import toolkit as tk
from benchmarks import memory
from benchmarks.gpu_check.correctness import decoder, require
from benchmarks.gpu_check.speed import peak_bytes
from toolkit.data.padding import IGNORED
from toolkit.models.flops import synchronised_time
from toolkit.run import sizing

WORDS = 64
STEPS = 2


def save_random_model(folder: Path, config: Any, device: torch.device) -> None:
    """Write bf16 weights one tensor at a time, so that the whole model is never in memory, and a tiny tokenizer."""
    with torch.device("meta"):
        outline = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    outline.config.update({"architectures": [type(outline).__name__], "dtype": torch.bfloat16, "eos_token_id": 0})
    outline.config.save_pretrained(folder)
    files: dict[str, str] = {}
    for name, like in outline.state_dict().items():
        weight = torch.ones_like(like, device=device)
        files[name] = f"model-{len(files)}.safetensors"
        values = weight.normal_(0, 0.02) if weight.ndim > 1 else weight
        safetensors.torch.save_file({name: values.cpu()}, folder / files[name], {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{number}": number for number in range(WORDS)}, "w1"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0").save_pretrained(folder)


def examples(length: int, prompt: int) -> list[dict[str, list[int]]]:
    rows = torch.randint(2, WORDS, (memory.BATCH_SIZE, length), generator=torch.manual_seed(prompt)).tolist()
    return [{"input_ids": ids, "labels": [IGNORED] * prompt + ids[prompt:]} for ids in rows]


def qlora(folder: Path, precision: str, toy: bool) -> Iterator[dict[str, Any]]:
    """Take the steps of `recipes/finetune.py` with its default flags, on examples of the default --max-length."""
    accelerator = tk.create_accelerator(precision)
    device = accelerator.device
    if accelerator.scaler is not None:
        accelerator.scaler = torch.amp.GradScaler(init_scale=256)  # at which the first step is not skipped
    length, new_tokens = (32, 4) if toy else (memory.LENGTH, memory.NEW_TOKENS)
    save_random_model(folder / "base", decoder().config if toy else memory.MODELS["Qwen3-8B"], device)
    capacity = memory.CARDS["24 GB, bf16"].memory
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        capacity = min(capacity, total)
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction((capacity - memory.CONTEXT) / total)
        torch.cuda.reset_peak_memory_stats()
    since = time.perf_counter()

    def measured(stage: str) -> dict[str, Any]:
        nonlocal since
        found = {"peak_gib": peak_bytes() / memory.GIB, "seconds": round(synchronised_time(device) - since, 1)}
        if device.type == "cuda":
            found["reserved_gib"] = torch.cuda.max_memory_reserved() / memory.GIB
            torch.cuda.reset_peak_memory_stats()
        since = time.perf_counter()
        return {stage: found}

    given: dict[str, Any] = {"model": str(folder / "base"), "output_dir": str(folder / "run"), "precision": precision}
    given |= {"quantize": "nf4", "lora_rank": memory.RANK, "batch_size": memory.BATCH_SIZE, "steps": STEPS}
    with patch.object(sizing, "usable_memory", lambda *_: capacity):
        base = tk.Pretrained(tk.ReplySettings(**given), "causal")
        model = base.load(accelerator, stop_ids=[0])
        yield measured("loading") | {"card_gib": capacity / memory.GIB}

        objective = tk.Replies(base.tokenizer, [0], new_tokens, ["exact_match"])
        valid = examples(length, prompt=length - 8)
        options = {"valid": valid, "tokenizer": base.tokenizer, "accelerator": accelerator}
        run = tk.Run(model, examples(length, prompt=1), objective, base.settings, **options)
        yield measured("trials")

        for batch in run:
            run.step(batch)
            chosen = {name: getattr(run.settings, name) for name in ("micro_batch_size", "gradient_checkpointing")}
            yield measured(f"step {run.steps_done}") | chosen
        require(math.isfinite(run.results["eval_loss"]), "The loss is not finite.")
        yield measured("evaluation and checkpoint")

        with accelerator.autocast():
            objective.samples(model, valid, 1)
        yield measured("samples")

        is_merged = (run.export() / "config.json").exists()
        yield measured("export") | {"merged": is_merged}
