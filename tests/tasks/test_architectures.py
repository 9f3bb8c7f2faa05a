"""Every causal and sequence-classification architecture gets plain PyTorch's update, or is refused."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.models.auto import modeling_auto

import toolkit as tk
from tests.support import models
from tests.support.architectures import tiny_models
from tests.support.runs import settings

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

ROWS = [{"input_ids": [*row["input_ids"], 2], "label": row["id"] % 2} for row in models.rows(4, lengths=[15, 11, 8, 5])]
NO_BALANCING = {"router_aux_loss_coef": 0.0, "aux_loss_coef": 0.0}  # one row at a time cannot give the batch's


def next_token_losses(model, row):
    ids = torch.tensor(row["input_ids"])
    return F.cross_entropy(model(ids[None], use_cache=False).logits[0, :-1], ids[1:], reduction="none")


def label_loss(model, row):
    ids = torch.tensor([row["input_ids"]])
    logits = model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits
    return F.cross_entropy(logits, torch.tensor([row["label"]]), reduction="none")


def plain_gradient(model, losses_of):
    loss = torch.cat([losses_of(model.train(), row) for row in ROWS]).mean()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    parts = torch.autograd.grad(loss, weights, materialize_grads=True)
    return loss.item(), torch.cat([part.flatten() for part in parts])


def assert_right_or_refused(folder, builders, losses_of, objective):
    for build in builders:
        try:
            model = build()
            loss, gradient = plain_gradient(copy.deepcopy(model), losses_of)
            break
        except Exception as error:  # configs and models raise many kinds
            failure = f"{type(error).__name__}: {error}"[:150]
    else:
        pytest.skip(f"it does not run tiny on token ids alone, in plain transformers. {failure}")
    if not gradient.isfinite().all() or not torch.equal(gradient, plain_gradient(copy.deepcopy(model), losses_of)[1]):
        pytest.skip("plain transformers gives it no finite gradient that repeats")
    try:
        run = tk.Run(model, ROWS, objective, settings(folder, batch_size=4, micro_batch_size=None))
    except tk.ToolkitError as refusal:
        print(f"Refused: {refusal}")
        return
    scores = run.backward(next(iter(run)))
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    found = torch.cat([(weight * 0 if weight.grad is None else weight.grad).flatten() for weight in weights])
    assert scores.loss == pytest.approx(loss, rel=1e-5)
    assert (found - gradient).norm() <= 1e-4 * gradient.norm()


@pytest.mark.parametrize("model_type", modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_a_causal_model(tmp_path, model_type):
    builders = tiny_models(model_type, transformers.AutoModelForCausalLM, is_decoder=True, **NO_BALANCING)
    assert_right_or_refused(tmp_path, builders, next_token_losses, tk.CausalLM())


@pytest.mark.parametrize("model_type", modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES)
def test_a_classifier(tmp_path, model_type):
    builders = tiny_models(model_type, transformers.AutoModelForSequenceClassification)
    objective = tk.Classification(models.WordPieces(), ["no", "yes"], "single_label")
    assert_right_or_refused(tmp_path, builders, label_loss, objective)
