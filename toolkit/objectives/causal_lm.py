"""Next-token prediction."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from toolkit.data.order import spread
from toolkit.errors import ToolkitError, first_line
from toolkit.evaluation import evaluation_mode
from toolkit.loss import Loss, Scores
from toolkit.objectives.objective import Objective
from toolkit.objectives.tokens import IGNORED, pad, perplexity, token_losses
from toolkit.wrappers import unwrap


class CausalLM(Objective):
    """Cross-entropy of the next token, for a transformers model or any module from ids to logits.

    An example is a dict of sequences of one length:

    - `input_ids`.
    - `labels` (optional): the ids, with -100 where a token is not to be predicted. Or `shift_labels`: what each
      position is to predict.
    - `attention_mask` (optional): positions where it is 0 are padding, and are removed.
    - `position_ids` (optional): they restart at 0 where a packed document begins.
    - `bytes` (optional, a number): the size of its text, for bits per byte.
    """

    def collate(self, examples: list[Any]) -> dict[str, Tensor]:
        rows = [_as_row(example) for example in examples]
        # Padding comes after every real token, so a causal model needs no mask to ignore it.
        batch = {"input_ids": pad((row["input_ids"] for row in rows), 0)}
        batch["shift_labels"] = pad((row["shift_labels"] for row in rows), IGNORED)
        if any("position_ids" in row for row in rows):
            batch["position_ids"] = pad((row.get("position_ids", range(len(row["input_ids"]))) for row in rows), 0)
        if all("bytes" in example for example in examples):
            batch["bytes"] = torch.tensor([float(example["bytes"]) for example in examples])
        return batch

    def __call__(self, model: Any, batch: Mapping[str, Tensor]) -> Loss:
        if "shift_labels" not in batch:
            raise ToolkitError("CausalLM scores batches of its own. Give the DataLoader collate_fn=objective.collate.")
        output = _forward(model, batch["input_ids"], batch.get("position_ids"))
        sums, counts = token_losses(getattr(output, "logits", output), batch["shift_labels"])
        # A row's bytes are a share of its documents', which is exact only over a whole set.
        terms = (
            {"bits_per_byte": (sums / math.log(2), batch["bytes"])} if "bytes" in batch and not model.training else {}
        )
        balancing = getattr(output, "aux_loss", None)
        if not isinstance(balancing, Tensor):
            return Loss(sums, counts, terms)
        return Loss(sums, counts, terms, penalty=balancing * _balancing_weight(model))

    def length(self, example: Any) -> int:
        if isinstance(example, Mapping) and "attention_mask" in example:
            return int(torch.as_tensor(example["attention_mask"]).sum())
        return super().length(example)

    def metrics(self, scores: Scores) -> dict[str, float]:
        return {"perplexity": perplexity(scores.loss)}

    def check(self, model: nn.Module, data: Any) -> None:
        packed = any("position_ids" in _as_row(data[index]) for index in spread(len(data), 8))
        if _sees(model, source=slice(4, 8), reader=slice(0, 4)):
            raise ToolkitError(
                f"{type(unwrap(model)).__name__} lets a token see later ones, so it would only learn to copy them. "
                "Use a causal model, or --objective mlm for an encoder."
            )
        if packed and not self.keeps_documents_apart(model):
            raise ToolkitError(
                f"{type(unwrap(model)).__name__} lets packed documents see one another, whatever their position ids. "
                "Use --packing none for one document per row, or --packing joined to accept it."
            )

    @staticmethod
    def keeps_documents_apart(model: nn.Module) -> bool:
        """Whether restarting the position ids hides one packed document from the next, found by trying it."""
        return not _sees(model, source=slice(0, 4), reader=slice(4, 8), positions=[0, 1, 2, 3, 0, 1, 2, 3])


def _as_row(example: Any) -> dict[str, Tensor]:
    """The example without padding, and with `shift_labels`."""
    if not isinstance(example, Mapping) or "input_ids" not in example:
        found = (
            f"has {', '.join(map(str, example))}" if isinstance(example, Mapping) else f"is a {type(example).__name__}"
        )
        raise ToolkitError(f"An example must be a dict with input_ids; this one {found}. Tokenise the data first.")
    names = [n for n in ("input_ids", "labels", "shift_labels", "position_ids", "attention_mask") if n in example]
    row = {name: pad([example[name]], 0)[0] for name in names}
    for name in names:
        if row[name].shape != row["input_ids"].shape:
            raise ToolkitError(f"An example has {len(row['input_ids'])} input_ids but {len(row[name])} {name}.")
    if "attention_mask" in row:
        row = {name: values[row["attention_mask"].bool()] for name, values in row.items()}
    if not len(row["input_ids"]):  # counts for nothing, but a model cannot run on nothing
        return {"input_ids": torch.tensor([0]), "shift_labels": torch.tensor([IGNORED])}
    if "shift_labels" not in row:
        row["shift_labels"] = row.get("labels", row["input_ids"]).roll(-1)
        row["shift_labels"][-1] = IGNORED
        if "position_ids" in row:  # a document's last token does not predict the next one's first
            row["shift_labels"][:-1][row["position_ids"].diff() != 1] = IGNORED
    return row


def _forward(model: Any, input_ids: Tensor, position_ids: Tensor | None) -> Any:
    inner = unwrap(model)
    accepted = inspect.signature(inner.forward).parameters
    options: dict[str, Any] = {}
    if hasattr(inner, "config") and hasattr(inner, "save_pretrained"):
        options["use_cache"] = False  # a cache, like a mask, stops transformers from seeing document boundaries
        if model.training and _balancing_weight(model):
            options["output_router_logits"] = True
    if position_ids is not None and ("position_ids" in accepted or options):
        options["position_ids"] = position_ids
    return model(input_ids, **options)


def _balancing_weight(model: Any) -> float:
    return getattr(getattr(unwrap(model), "config", None), "router_aux_loss_coef", None) or 0.0


def _sees(model: Any, source: slice, reader: slice, positions: list[int] | None = None) -> bool:
    """Whether the logits at `reader` depend on the tokens at `source`.

    A masked path has a gradient of exactly zero, so this needs no tolerance, and works on untrained weights.
    """
    model = unwrap(model)
    embeddings = (module for module in model.modules() if isinstance(module, nn.Embedding))
    embedding = model.get_input_embeddings() if hasattr(model, "get_input_embeddings") else next(embeddings, None)
    if embedding is None:
        return positions is not None
    device = next(model.parameters()).device
    input_ids = torch.arange(16, device=device).view(2, 8) % getattr(embedding, "num_embeddings", 16)
    position_ids = None if positions is None else torch.tensor([positions] * 2, device=device)
    embedded: list[Tensor] = []

    def watch(_module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    try:
        with evaluation_mode(model), torch.enable_grad(), embedding.register_forward_hook(watch):
            output = _forward(model, input_ids, position_ids)
            logits = getattr(output, "logits", output)[:, reader]
            if not embedded:
                return positions is not None
            (gradient,) = torch.autograd.grad(logits.float().square().sum(), embedded[0])
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        raise ToolkitError(f"{type(model).__name__} failed on a trial batch: {first_line(error)}") from error
    return bool(gradient[:, source].nan_to_num(0, 0, 0).any())
