"""Estimate the peak memory of each stage of QLoRA on an 8B model, with default flags, on 16 and 24 GB cards.

    python -m benchmarks.memory

It needs no GPU and no weights. The toolkit's own sizing, transformers, peft and bitsandbytes run on fake tensors, which
have shapes but no data, and the bytes of the live ones are counted. An allocation beyond the card's memory raises, as
it would on a GPU. CUDA's context, the kernels' work space and fragmentation are not counted.
"""

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch import Tensor, nn
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import toolkit as tk
from toolkit.models import lm_loss
from toolkit.models.blocks import output_layer
from toolkit.models.fast_paths import FastPaths
from toolkit.models.trial import in_fp32
from toolkit.run import sizing
from toolkit.run.objective import LossModule
from toolkit.run.prepare import Prepared

GIB = 2**30
CONTEXT = GIB // 2  # CUDA's own share of a card
LENGTH = 1024  # of every example, which is the most that the default --max-length allows
BATCH_SIZE = 16
NEW_TOKENS = 256
RANK = 16
SHAPE = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
MODELS = {
    "Llama-3.1-8B": transformers.LlamaConfig(
        vocab_size=128_256, num_hidden_layers=32, intermediate_size=14336, **SHAPE
    ),
    "Qwen3-8B": transformers.Qwen3Config(vocab_size=151_936, num_hidden_layers=36, intermediate_size=12288, **SHAPE),
}


@dataclass(frozen=True)
class Card:
    """`memory` is what the card reports. An fp16 run keeps the weights that are not quantised in fp32."""

    memory: int
    frozen_dtype: torch.dtype


CARDS = {"24 GB, bf16": Card(22 * GIB, torch.bfloat16), "16 GB, fp16": Card(29 * GIB // 2, torch.float32)}


class Allocations(TorchDispatchMode):
    """Counts the bytes of the live fake tensors, and raises beyond `capacity`."""

    def __init__(self, capacity: float) -> None:
        super().__init__()
        self.capacity = capacity
        self.live = 0
        self.peak = 0
        self._seen = weakref.WeakSet[Any]()

    def __torch_dispatch__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, FakeTensor):
                self.add(tensor)
        hidden = 0
        if function.name() == "bitsandbytes::gemm_4bit":  # which dequantises the weight inside
            hidden = math.prod(args[2]) * args[0].element_size()
        if self.live + hidden > self.capacity:
            raise torch.OutOfMemoryError("The card is out of memory.")
        self.peak = max(self.peak, self.live + hidden)
        return result

    def add(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if storage not in self._seen:
            self._seen.add(storage)
            self.live += storage.nbytes()
            weakref.finalize(storage, self._release, storage.nbytes())

    def _release(self, size: int) -> None:
        self.live -= size

    def peak_of(self, work: Callable[[], Any]) -> float:
        """Return the peak during `work()`, in GiB."""
        self.peak = self.live
        work()
        return self.peak / GIB


def fake_model(config: Any, dtype: torch.dtype, allocations: Allocations) -> Any:
    """Return the model as `--quantize nf4 --lora-rank 16` loads it, with fake weights."""
    import bitsandbytes
    import peft

    mode = FakeTensorMode(allow_non_fake_inputs=True)

    def empty(*shape: int, dtype: torch.dtype) -> Tensor:
        with mode:
            tensor = torch.empty(shape, dtype=dtype)
        allocations.add(tensor)
        return tensor

    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
        linear = {name: part for name, part in model.model.named_modules() if isinstance(part, nn.Linear)}
        for name, layer in linear.items():
            quantized = bitsandbytes.nn.Linear4bit(layer.in_features, layer.out_features, False, torch.bfloat16)
            quantized.support_avx512bf16_for_cpu = False
            model.model.set_submodule(name, quantized)
        model.is_loaded_in_4bit = True
        model = peft.get_peft_model(model, peft.LoraConfig(r=RANK, target_modules="all-linear"))
    for part in model.modules():
        for name, buffer in list(part.named_buffers(recurse=False)):
            setattr(part, name, empty(*buffer.shape, dtype=buffer.dtype))
        if isinstance(part, bitsandbytes.nn.Linear4bit):
            shape = torch.Size([part.out_features, part.in_features])
            scales = empty(shape.numel() // 64, dtype=torch.float32)  # Real ones are quantised too, to a quarter.
            packed: Any = nn.Parameter(empty(shape.numel() // 2, 1, dtype=torch.uint8), requires_grad=False)
            packed.quant_state = bitsandbytes.functional.QuantState(scales, shape, None, 64, "nf4", dtype)
            part.weight = packed
        else:
            for name, weight in list(part.named_parameters(recurse=False)):
                kind = torch.float32 if weight.requires_grad else dtype
                setattr(part, name, nn.Parameter(empty(*weight.shape, dtype=kind), weight.requires_grad))
    return model


@contextmanager
def sized_as_on(card: Card) -> Iterator[None]:
    """Give the CPU the card's memory and a GPU's limits. bf16 autocast stands in for fp16, which has the same size."""
    with (
        patch.object(sizing, "usable_memory", lambda *_: card.memory),
        patch.multiple(sizing, CPU_TOKENS_PER_PASS=sizing.GPU_TOKENS_PER_PASS, LARGE_VOCABULARY=math.inf),
        patch.multiple(lm_loss, CPU_BLOCK=lm_loss.GPU_BLOCK, CPU_HALF_BLOCK=lm_loss.GPU_BLOCK),
        patch.object(lm_loss, "CPU_KEPT", lm_loss.GPU_KEPT),
        # These two ask for a weight's exact type, which a fake one does not have.
        patch.object(lm_loss, "plain_output_layer", output_layer),
        patch("toolkit.models.trial.Tensor", FakeTensor),
    ):
        yield


def estimate(config: Any, card: Card, length: int = LENGTH) -> dict[str, Any]:
    """Return each stage's peak in GiB, and the sizes that the toolkit chooses."""
    allocations = Allocations(card.memory - CONTEXT)
    accelerator = tk.create_accelerator("bf16")
    model = fake_model(config, card.frozen_dtype, allocations)
    objective = tk.CausalLM()
    # A trial of a fast path needs values. These two architectures pass this one.
    fast_paths = FastPaths(model, lm_loss.FusedLoss(model, model.lm_head, lm_loss.LogitTransform()))
    module = LossModule(model, objective, fast_paths).train()
    wrapped = accelerator.prepare_model(module, device_placement=False, evaluation_mode=True)
    settings = tk.Settings(batch_size=BATCH_SIZE)
    prepared = Prepared(accelerator, settings, model, objective, fast_paths, module, wrapped)
    data = [{"input_ids": [1] * length}] * BATCH_SIZE

    def ids(rows: int, tokens: int) -> Tensor:
        return torch.ones(rows, tokens, dtype=torch.long)

    def trial() -> None:
        """Run one example and then two, and hold their logits and a copy, as the trial of padding does."""
        with in_fp32(model):
            logits = [model(ids(count, length), use_cache=False).logits for count in (1, 2)]
            logits += [item.clone() for item in logits]

    def train() -> None:
        wrapped(objective.collate(data[: settings.micro_batch_size])).sums.sum().backward()

    @torch.no_grad()
    def evaluate() -> None:
        wrapped.eval()(objective.collate(data[: max(rows, settings.micro_batch_size or 1)]))

    @torch.no_grad()
    def generate() -> None:
        """Take the reply for a part of the prompt, which gives the last step's cache and a larger first step."""
        with accelerator.autocast():
            model(ids(rows, length + NEW_TOKENS), use_cache=True, logits_to_keep=1)

    with sized_as_on(card), allocations:
        found: dict[str, Any] = {"Weights": allocations.live / GIB, "Trials in fp32": allocations.peak_of(trial)}
        settings.micro_batch_size = sizing._training_size(prepared, data, None)  # It may fill the card on purpose.
        trainable = [weight for weight in model.parameters() if weight.requires_grad]
        moments = [torch.empty_like(weight) for weight in trainable * 2]
        for weight in trainable:  # from the step's earlier passes
            weight.grad = torch.empty_like(weight)
        rows = sizing.generation_size(accelerator, model, settings, BATCH_SIZE, length + NEW_TOKENS, training=True)
        for stage, work in {"Training": train, "Evaluation": evaluate, "Generation": generate}.items():
            found[stage] = allocations.peak_of(work)
        del moments
    found["Micro-batch size"] = settings.micro_batch_size
    return found | {"Gradient checkpointing": settings.gradient_checkpointing, "Replies generated at once": rows}


def main() -> None:
    columns = {f"{name}, {card}": estimate(MODELS[name], CARDS[card]) for card in CARDS for name in MODELS}
    print(f"| | {' | '.join(columns)} |\n" + "|---" * (1 + len(columns)) + "|")
    for row in next(iter(columns.values())):
        cells = (column[row] for column in columns.values())
        print(f"| {row} | {' | '.join(f'{cell:.1f}' if isinstance(cell, float) else str(cell) for cell in cells)} |")


if __name__ == "__main__":
    main()
