"""Blocks that run on real tokens alone, against each example by itself."""

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers

import toolkit as tk
from tests.objectives.test_decoders import tiny
from tests.speed.test_head import assert_same_gradients, lora
from tests.support import models, plain, runs, tasks
from toolkit.speed.blocks import blocks_of
from toolkit.speed.padding import padding_skipped

LENGTHS = [9, 2, 17, 5, 12]
ROWS = [row | {"label": row["id"] % 2} for row in models.rows(5, lengths=LENGTHS)]
SHARES = torch.tensor([1, 3, -2, 0, 0.5])


def watch_tokens(model):
    """The shape of what the first block's first norm gets, in each pass."""
    seen = []
    layer = next(part for part in blocks_of(model)[0].modules() if "Norm" in type(part).__name__)
    layer.register_forward_pre_hook(lambda _, inputs: seen.append(tuple(inputs[0].shape[:2])))
    return seen


def checkpointed():
    model = tiny("llama").train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


DECODERS = {
    "llama": lambda: tiny("llama", num_key_value_heads=1),
    "gpt2": lambda: tiny("gpt2"),
    "sliding": lambda: tiny("mistral", sliding_window=10),
    "lora": lambda: lora("q_proj", "down_proj"),
    "checkpointed": checkpointed,
}
PADDED = {
    "eager": lambda: tiny("llama", "eager"),
    "experts": lambda: models.mixtral(router_aux_loss_coef=0.0),
    "convolutions": lambda: tiny("lfm2", layer_types=["conv", "full_attention"]),
}


@pytest.mark.parametrize("kind", DECODERS | PADDED)
def test_a_decoder_gives_each_row_the_loss_and_gradient_that_it_gets_alone(kind, capsys):
    model, objective = (DECODERS | PADDED)[kind](), tk.CausalLM()
    objective.check(model, ROWS)
    expected, seen = torch.stack([plain.summed_loss(model, row)[0] for row in ROWS]), watch_tokens(model)
    with padding_skipped(model):
        sums = objective(model, objective.collate(ROWS)).sums
        torch.testing.assert_close(sums, expected)
        assert_same_gradients(model, sums @ SHARES, expected @ SHARES)
    assert seen[0] == ((1, sum(LENGTHS) - 5) if kind in DECODERS else (5, 17))  # no target follows a last token
    assert capsys.readouterr().err.count("is run on padding too") == (kind in PADDED)


def classifier(kind, **options):
    return tiny(kind, auto=transformers.AutoModelForSequenceClassification, **options)


def adapted():
    """Its adapters start at zero, where some of them have no gradient to be judged by."""
    config = peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["query", "value", "dense"])
    return peft.get_peft_model(classifier("bert"), config)


CLASSIFIERS = {
    "distilbert": (lambda: classifier("distilbert", hidden_dim=32), True),
    "roberta": (lambda: classifier("roberta"), True),
    "lora": (adapted, True),
    "mean of tokens": (lambda: classifier("modernbert", classifier_pooling="mean", local_attention=8), False),
    "last token": (lambda: classifier("llama"), False),
}


@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_a_classifier_gives_each_row_the_loss_and_gradient_that_it_gets_alone(kind, monkeypatch):
    build, reads_first = CLASSIFIERS[kind]
    model, objective = build(), tk.Classification(tasks.tokenizer(), ["a", "b"], "single_label")
    objective.pad_id = 1
    objective.check(model, ROWS)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight)
    logits = torch.cat([model(torch.tensor([row["input_ids"]])).logits for row in ROWS])
    expected = F.cross_entropy(logits, torch.tensor([row["label"] for row in ROWS]), reduction="none")
    shapes, linear = set(), F.linear
    monkeypatch.setattr(F, "linear", lambda hidden, *rest: shapes.add(hidden.shape[:2]) or linear(hidden, *rest))
    with padding_skipped(model):
        sums = objective(model, objective.collate(ROWS)).sums
    torch.testing.assert_close(sums, expected)
    assert_same_gradients(model, sums @ SHARES, expected @ SHARES)
    assert (1, sum(LENGTHS)) in shapes
    assert ((1, 5) in shapes) == reads_first


def test_a_block_that_mixes_tokens_outside_its_attention_keeps_its_padding(capsys):
    class Smeared(torch.nn.Linear):
        def forward(self, hidden):
            return super().forward(hidden).cumsum(1)

    model, objective = tiny("llama"), tk.CausalLM()
    model.model.layers[0].mlp = Smeared(16, 16)
    objective.check(model, ROWS)
    with padding_skipped(model):
        sums = objective(model, objective.collate(ROWS)).sums
    torch.testing.assert_close(sums, torch.stack([plain.summed_loss(model, row)[0] for row in ROWS]))
    assert "a trial gave other logits" in capsys.readouterr().err


def test_a_run_skips_padding_and_leaves_the_model_as_it_was(tmp_path):
    model = models.llama()
    run = tk.Run(model, ROWS, tk.CausalLM(), runs.settings(tmp_path, steps=1, batch_size=5, micro_batch_size=5))
    seen = watch_tokens(model)
    run.fit()
    assert seen == [(1, sum(LENGTHS) - 5)]
    assert model.config._attn_implementation == "sdpa"
    assert not any("forward" in vars(part) for part in model.modules())
