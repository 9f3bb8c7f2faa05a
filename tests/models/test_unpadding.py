"""Blocks that run on real tokens alone, against each example by itself."""

from functools import partial

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers

import toolkit as tk
from tests.models.test_lm_loss import assert_same_gradients, lora
from tests.support import models, plain, runs, tasks
from tests.support.fast import checked
from tests.tasks.test_decoders import tiny
from toolkit.models.blocks import blocks_of
from toolkit.models.presets import init_at_zero

LENGTHS = [9, 2, 17, 5, 12]
ROWS = [row | {"label": row["id"] % 2} for row in models.rows(5, lengths=LENGTHS)]
SHARES = torch.tensor([1, 3, -2, 0, 0.5])


def watch_tokens(model):
    """The shape of what the first block's first norm gets, in each pass. A hook would turn the path off."""
    seen = []
    layer = next(part for part in blocks_of(model)[0].modules() if "Norm" in type(part).__name__)

    class Watched(type(layer)):
        def forward(self, hidden):
            seen.append(tuple(hidden.shape[:2]))
            return super().forward(hidden)

    layer.__class__ = Watched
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
    "experts": lambda: models.mixtral(router_aux_loss_coef=0.0),
}
PADDED = {
    "eager": lambda: tiny("llama", "eager"),
    "convolutions": lambda: tiny("lfm2", layer_types=["conv", "full_attention"]),
}


@pytest.mark.parametrize("kind", DECODERS | PADDED)
def test_a_decoder_gives_each_row_the_loss_and_gradient_that_it_gets_alone(kind, capsys):
    model, objective = (DECODERS | PADDED)[kind](), tk.CausalLM()
    checked(objective, model, ROWS)
    expected, seen = torch.stack([plain.summed_loss(model, row)[0] for row in ROWS]), watch_tokens(model)
    with objective.fast_paths.in_training():
        sums = objective(model, objective.collate(ROWS)).sums
        torch.testing.assert_close(sums, expected)
        assert_same_gradients(model, sums @ SHARES, expected @ SHARES)
    assert seen[0] == ((1, sum(LENGTHS) - 5) if kind in DECODERS else (5, 17))  # no target follows a last token
    assert capsys.readouterr().err.count("the pass without padding does not suit") == (kind in PADDED)


def classifier(kind, **options):
    return tiny(kind, auto=transformers.AutoModelForSequenceClassification, **options)


def adapted():
    config = peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["query", "value", "dense"])
    return peft.get_peft_model(classifier("bert"), config)


CLASSIFIERS = {
    "distilbert": lambda: classifier("distilbert", hidden_dim=32),
    "roberta": lambda: classifier("roberta"),
    "lora": adapted,
    "mean of tokens": lambda: classifier("modernbert", classifier_pooling="mean", local_attention=8),
    "last token": lambda: classifier("llama"),
}


@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_a_classifier_gives_each_row_the_loss_and_gradient_that_it_gets_alone(kind, monkeypatch):
    model, objective = CLASSIFIERS[kind](), tk.Classification(tasks.tokenizer(), ["a", "b"], "single_label")
    objective.pad_id = 1
    checked(objective, model, ROWS)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight)
    logits = torch.cat([model(torch.tensor([row["input_ids"]])).logits for row in ROWS])
    expected = F.cross_entropy(logits, torch.tensor([row["label"] for row in ROWS]), reduction="none")
    shapes, linear = set(), F.linear
    monkeypatch.setattr(F, "linear", lambda hidden, *rest: shapes.add(hidden.shape[:2]) or linear(hidden, *rest))
    with objective.fast_paths.in_training():
        sums = objective(model, objective.collate(ROWS)).sums
    torch.testing.assert_close(sums, expected)
    assert_same_gradients(model, sums @ SHARES, expected @ SHARES)
    assert (1, sum(LENGTHS)) in shapes


def test_a_block_that_mixes_tokens_outside_its_attention_keeps_its_padding(capsys):
    class Smeared(torch.nn.Linear):
        def forward(self, hidden):
            return super().forward(hidden).cumsum(1)

    model, objective = tiny("llama"), tk.CausalLM()
    model.model.layers[0].mlp = Smeared(16, 16)
    checked(objective, model, ROWS)
    with objective.fast_paths.in_training():
        sums = objective(model, objective.collate(ROWS)).sums
    torch.testing.assert_close(sums, torch.stack([plain.summed_loss(model, row)[0] for row in ROWS]))
    assert "the pass without padding does not suit" in capsys.readouterr().err


@pytest.mark.parametrize("rows", [ROWS, [{"input_ids": [5, 6, 7, *row["input_ids"]]} for row in ROWS]])
def test_a_leak_between_examples_that_is_too_weak_to_move_the_logits_is_found(rows):
    """Training may strengthen it."""

    class Leaky(torch.nn.Linear):
        def forward(self, hidden):
            return super().forward(hidden + 1e-7 * hidden.cumsum(1))

    model = tiny("llama")
    model.model.layers[0].mlp.up_proj = Leaky(16, 32)
    assert not checked(tk.CausalLM(), model, rows).unpadding


def test_matrices_that_start_at_zero_neither_fail_the_trial_nor_hide_anything_from_it():
    class Smeared(torch.nn.Linear):
        def forward(self, hidden):
            return super().forward(hidden).cumsum(1)

    sound, smeared = (init_at_zero(models.llama()) for _ in range(2))
    smeared.model.layers[0].mlp.up_proj = Smeared(16, 32)
    before = plain.weights(sound)
    assert checked(tk.CausalLM(), sound, ROWS).unpadding
    assert not checked(tk.CausalLM(), smeared, ROWS).unpadding
    plain.assert_identical(plain.weights(sound), before)
    with pytest.raises(tk.ToolkitError, match="lets a token see later ones"):
        checked(tk.CausalLM(), init_at_zero(models.llama(is_causal=False)), ROWS)


def test_experts_are_balanced_as_on_padded_rows():
    model, objective = models.mixtral().train(), tk.CausalLM()
    rows = [{"input_ids": [5, 6, 7, *row["input_ids"]]} for row in ROWS]
    checked(objective, model, rows)
    batch = objective.collate(rows)
    mask = torch.arange(20) < 3 + torch.tensor(LENGTHS)[:, None]
    expected = model(batch["input_ids"], attention_mask=mask, output_router_logits=True).aux_loss / 2
    seen = watch_tokens(model)
    with objective.fast_paths.in_training():
        penalty = objective(model, batch).penalty
    torch.testing.assert_close(penalty, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, model.model.embed_tokens.weight) for loss in (penalty, expected))
    )
    assert seen == [(1, 3 + sum(LENGTHS))]


def test_a_run_skips_padding_and_leaves_the_model_as_it_was(tmp_path):
    model = models.llama()
    run = tk.Run(model, ROWS, tk.CausalLM(), runs.settings(tmp_path, steps=1, batch_size=5, micro_batch_size=5))
    seen = watch_tokens(model)
    run.fit()
    assert seen == [(1, sum(LENGTHS) - 5)]
    assert model.config._attn_implementation == "sdpa"
    assert not any("forward" in vars(part) for part in model.modules())


PACKED = [{"input_ids": ROWS[2]["input_ids"][:12], "position_ids": [3, 4, 0, 1, 2, 3, 4, 5, 6, 0, 1, 2]}] * 2
PACKED += [{"input_ids": ROWS[0]["input_ids"], "position_ids": [0, 1, 2, 3, 0, 1, 2, 3, 4]}]


def loss_of_documents(model, row):
    ids, positions = torch.tensor(row["input_ids"]), torch.tensor(row["position_ids"])
    cuts = (positions[1:] == 0).nonzero()[:, 0] + 1
    pieces = zip(ids.tensor_split(cuts), positions.tensor_split(cuts), strict=True)
    return sum(
        F.cross_entropy(model(piece[None], position_ids=places[None]).logits[0, :-1], piece[1:], reduction="sum")
        for piece, places in pieces
    )


@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3", "gemma3_text"])
def test_packed_documents_get_their_own_losses_with_no_mask_over_a_whole_row(kind, monkeypatch):
    options = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]} if "gemma" in kind else {}
    model, objective = tiny(kind, **options), tk.CausalLM()
    checked(objective, model, PACKED)
    expected = torch.stack([loss_of_documents(model, row) for row in PACKED])
    monkeypatch.delattr(F, "scaled_dot_product_attention")
    with objective.fast_paths.in_training():
        sums = objective(model, objective.collate(PACKED)).sums
    torch.testing.assert_close(sums, expected)
    assert_same_gradients(model, sums @ SHARES[:3], expected @ SHARES[:3])


@pytest.mark.parametrize("kind", ["packed", "sliding", "encoder"])
def test_attention_with_dropout_keeps_rows_and_documents_apart(kind):
    """A rate this small drops nothing."""
    objective, rows = tk.CausalLM(), PACKED if kind == "packed" else ROWS
    model = tiny("mistral", attention_dropout=1e-12, sliding_window=4 if kind == "sliding" else None).train()
    if kind == "encoder":
        model = classifier("modernbert", classifier_pooling="mean", local_attention=8, attention_dropout=1e-12).train()
        objective = tk.Classification(tasks.tokenizer(), ["a", "b"], "single_label")
        objective.pad_id = 1
    checked(objective, model, rows)
    expected = torch.cat([objective(model, objective.collate([row])).sums for row in rows])
    seen = watch_tokens(model)
    with objective.fast_paths.in_training():
        torch.testing.assert_close(objective(model, objective.collate(rows)).sums, expected)
    assert seen[0][0] == 1


def test_a_hook_on_a_block_sees_rows_and_a_plain_call_keeps_its_mask():
    model, objective, seen = tiny("llama"), tk.CausalLM(), []
    checked(objective, model, ROWS)
    inputs = {"input_ids": torch.tensor([[5, 6, 7]]), "attention_mask": torch.tensor([[0, 1, 1]])}
    expected = model(**inputs).logits
    model.model.layers[0].register_forward_hook(lambda _block, _inputs, output: seen.append(output.shape))
    with objective.fast_paths.in_training():
        objective(model, objective.collate(ROWS))
        torch.testing.assert_close(model(**inputs).logits, expected)
    assert seen[0] == (5, 17, 16)


@pytest.fixture
def flash_attention_2(monkeypatch):
    """transformers' own flash attention, over plain arithmetic in place of the package's two functions."""

    def dense(query, key, value, **_):
        parts = (part.transpose(1, 2) for part in (query, key, value))
        return F.scaled_dot_product_attention(*parts, is_causal=True).transpose(1, 2)

    def by_sequence(query, key, value, cu_seqlens_q, **_):
        pieces = zip(
            *(part[None].tensor_split(cu_seqlens_q[1:-1].long(), 1) for part in (query, key, value)), strict=True
        )
        return torch.cat([dense(*piece) for piece in pieces], 1)[0]

    flash = transformers.modeling_flash_attention_utils
    for name, function in {"_flash_fn": dense, "_flash_varlen_fn": by_sequence}.items():
        monkeypatch.setattr(flash, name, function)
    monkeypatch.setattr(flash, "_loaded_implementation", "flash_attention_2")
    for name in {"_process_flash_kwargs_fn", "_process_paged_kwargs_fn"} & vars(flash).keys():
        monkeypatch.setattr(flash, name, lambda **_: {})
    monkeypatch.setattr(transformers.integrations.flash_attention, "get_target_dtype", lambda *_: None)


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_flash_attention_2_keeps_packed_documents_apart(kind, flash_attention_2):
    build = models.llama if kind == "llama" else partial(models.mixtral, router_aux_loss_coef=0.0)
    model, objective = build(), tk.CausalLM()
    expected = torch.stack([loss_of_documents(model, row) for row in PACKED])
    model.config._attn_implementation_internal = "flash_attention_2"
    assert objective.keeps_documents_apart(model)
    checked(objective, model, PACKED)
    seen = watch_tokens(model)
    with objective.fast_paths.in_training():
        torch.testing.assert_close(objective(model, objective.collate(PACKED)).sums, expected)
    torch.testing.assert_close(objective(model.eval(), objective.collate(PACKED)).sums, expected)
    assert seen == [(1, 30), (3, 12)]
