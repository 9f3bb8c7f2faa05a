"""Imported once by the fork server, so that none of the processes that it starts has to import these again."""

import gc
import importlib

LIBRARIES = [
    "datasets",
    "evaluate",
    "pytest",
    "rouge_score.rouge_scorer",
    "sacrebleu",
    "seqeval.metrics",
    "torch.distributed.algorithms.ddp_comm_hooks",
    "torch.distributed.fsdp",
    "transformers.models.qwen3.modeling_qwen3",
    "transformers.models.t5.modeling_t5",
    # peft imports bitsandbytes, which spends over a second on these two. The emulated GPU must not have it loaded.
    "torch._dynamo.repro.after_dynamo",
    "torch._inductor.compile_fx",
]

gc.disable()  # Imports leave little garbage, and looking for it takes a quarter of their time.
try:
    for name in ["tests.support.runs", "tests.support.tasks", *LIBRARIES]:
        importlib.import_module(name)
    toolkit = importlib.import_module("toolkit")
    for name in toolkit.__all__:
        getattr(toolkit, name)
finally:
    gc.freeze()  # Otherwise each process's first full collection would walk, and so copy, all of these objects.
    gc.enable()
