import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils.data import DataLoader

import toolkit as tk
from tests.support import models, plain
from tests.support.text import BOS, EOS, byte_tokenizer, corpus_of

OBJECTIVE = tk.CausalLM()
SEQ2SEQ = {"vocab_size": models.VOCABULARY, "d_model": 16}


def bart():
    shape = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 32, "max_position_embeddings": 32}
    config = transformers.BartConfig(**SEQ2SEQ, **shape, dropout=0.0, init_std=0.2)
    return models.build(transformers.BartForCausalLM, config)


def t5():
    shape = {"d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0, "decoder_start_token_id": 0}
    return models.build(transformers.T5ForConditionalGeneration, transformers.T5Config(**SEQ2SEQ, **shape))


def score(model, examples):
    return OBJECTIVE(model, OBJECTIVE.collate(examples))


def gradients_of(model):
    """None for an unused weight, such as BART's cross-attention."""
    return {name: weight.grad for name, weight in model.named_parameters()}


def trained_and_evaluated(model, loader, loss_fn):
    accelerator = tk.create_accelerator("fp32")
    model = accelerator.prepare(model)
    trained = tk.backward(accelerator, model, list(loader), loss_fn)
    return trained, gradients_of(model), tk.evaluate(accelerator, model, loader, loss_fn)


@pytest.mark.parametrize("build", [models.llama, bart])
def test_each_position_is_scored_against_the_next_token_whoever_would_shift(build):
    """L8, L9."""
    examples, reference = models.rows(3, lengths=[9, 2, 5]), build()
    expected = plain.mean_loss(reference, examples)
    expected.backward()
    loader = DataLoader(examples, 2, collate_fn=OBJECTIVE.collate)
    trained, gradients, evaluated = trained_and_evaluated(build(), loader, OBJECTIVE)
    assert (trained.count, evaluated.count) == (13, 13)
    assert (trained.loss, evaluated.loss) == pytest.approx((expected.item(),) * 2, rel=1e-6)
    torch.testing.assert_close(gradients, gradients_of(reference))


def test_an_encoder_decoder_is_scored_on_every_label_unshifted():
    """L8, L9."""

    def loss_fn(model, batch):
        losses = F.cross_entropy(model(**batch).logits.transpose(1, 2), batch["labels"], reduction="none")
        return tk.Loss(losses.sum(1), (batch["labels"] != -100).sum(1))

    sources, labels = torch.tensor([[7, 8, 9], [9, 6, 5]]), torch.arange(10, 20).view(2, 5)
    reference, shifted = t5(), F.pad(labels[:, :-1], (1, 0))
    expected = F.cross_entropy(reference(sources, decoder_input_ids=shifted).logits.flatten(0, 1), labels.flatten())
    expected.backward()
    loader = DataLoader([{"input_ids": ids, "labels": wanted} for ids, wanted in zip(sources, labels, strict=True)])
    trained, gradients, evaluated = trained_and_evaluated(t5(), loader, loss_fn)
    assert (trained.count, evaluated.count) == (10, 10)
    assert (trained.loss, evaluated.loss) == pytest.approx((expected.item(),) * 2, rel=1e-6)
    torch.testing.assert_close(gradients, gradients_of(reference))


def test_only_labelled_tokens_are_targets():
    model, example = models.llama(), {"input_ids": [5, 6, 7, 8, 9], "labels": [-100, -100, -100, 8, 9]}
    loss = score(model, [example])
    assert loss.counts.tolist() == [2]
    torch.testing.assert_close(loss.sums[0], plain.summed_loss(model, example)[0])


@pytest.mark.parametrize("eos", [0, 2])
def test_a_real_eos_is_a_target_where_pad_is_eos(eos):
    """D1."""
    examples = [
        {"input_ids": [5, 6, 7, eos], "attention_mask": [1, 1, 1, 1]},
        {"input_ids": [5, eos, eos, eos], "attention_mask": [1, 1, 0, 0]},
        {"input_ids": [eos, eos, 6, eos], "attention_mask": [0, 0, 1, 1]},
        {"input_ids": [7, eos]},
    ]
    targets = [
        [token for token in row if token != -100] for row in OBJECTIVE.collate(examples)["shift_labels"].tolist()
    ]
    assert targets == [[6, 7, eos], [eos], [eos], [eos]]
    assert [OBJECTIVE.length(example) for example in examples] == [4, 2, 2, 2]
    model = models.gpt2()
    expected = [
        plain.summed_loss(model, {"input_ids": ids})[0] for ids in ([5, 6, 7, eos], [5, eos], [6, eos], [7, eos])
    ]
    torch.testing.assert_close(score(model, examples).sums, torch.stack(expected))


def test_rows_with_nothing_to_predict_count_for_nothing():
    loss = score(models.llama(), [{"input_ids": []}, {"input_ids": [5]}, {"input_ids": [5, 6], "labels": [5, -100]}])
    assert loss.sums.tolist() == loss.counts.tolist() == [0, 0, 0]


def test_bits_per_byte_is_the_summed_bits_over_the_texts_bytes(tmp_path):
    texts, model = ["héllo", "a", "語 and more"], models.llama(vocab_size=260)
    nats = sum(plain.summed_loss(model, {"input_ids": [BOS, *text.encode(), EOS]})[0].item() for text in texts)
    parts = [tk.tokenize(corpus_of(part, tmp_path), byte_tokenizer()) for part in (texts[:2], texts[2:])]
    rows = [row for tokens in parts for row in tk.CausalRows(tokens, 16)]  # two rows, and no document is cut
    accelerator = tk.create_accelerator("fp32")
    scores = tk.evaluate(accelerator, model, DataLoader(rows, 1, collate_fn=OBJECTIVE.collate), OBJECTIVE)
    assert scores.terms == {"bits_per_byte": pytest.approx(nats / math.log(2) / 19, rel=1e-6)}
    assert OBJECTIVE.metrics(scores) == {"perplexity": pytest.approx(math.exp(nats / 22), rel=1e-5)}


@pytest.mark.parametrize("packing", ["apart", "joined", "none"])
def test_a_model_that_knows_nothing_pays_the_same_bits_per_byte_however_rows_are_cut(tmp_path, packing):
    model = models.llama(vocab_size=260)
    torch.nn.init.zeros_(model.lm_head.weight)
    rows = tk.CausalRows(tk.tokenize(corpus_of(["héllo", "a", "語 and more"], tmp_path), byte_tokenizer()), 5, packing)
    loader = DataLoader(rows, 2, collate_fn=OBJECTIVE.collate)
    scores = tk.evaluate(tk.create_accelerator("fp32"), model, loader, OBJECTIVE)
    assert scores.terms["bits_per_byte"] == pytest.approx(22 * math.log2(260) / 19, rel=1e-6)


def jetmoe():
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "kv_channels": 8, "aux_loss_coef": 0.5}
    config = transformers.JetMoeConfig(vocab_size=models.VOCABULARY, num_key_value_heads=2, **shape)
    return models.build(transformers.JetMoeForCausalLM, config)


@pytest.mark.parametrize("build", [models.mixtral, jetmoe])
def test_the_balancing_loss_is_a_penalty_apart_from_the_token_loss(build):
    model, examples = build(), models.rows(2, lengths=[6, 6])
    loss = score(model, examples)
    balancing = model(torch.tensor([row["input_ids"] for row in examples]), output_router_logits=True).aux_loss
    torch.testing.assert_close(loss.penalty, 0.5 * balancing)
    torch.testing.assert_close(loss.sums.sum() / 10, plain.mean_loss(model, examples))
    assert loss.penalty.requires_grad
    assert score(model.eval(), examples).penalty is None


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_collating_changes_no_example_and_shares_no_memory(kind, workers):
    """D7."""
    examples = [
        {"input_ids": kind([5, 6, 7])},
        {"input_ids": kind([5, 6, 7]), "labels": kind([5, 6, 7]), "position_ids": kind([0, 1, 0])},
        {"input_ids": kind([5, 6]), "shift_labels": kind([6, 7])},
    ]
    before = copy.deepcopy(examples)
    loader = DataLoader(examples, 1, collate_fn=OBJECTIVE.collate, num_workers=workers)
    batches = list(loader)
    untouched = copy.deepcopy(batches)
    for batch, original in zip(batches, untouched, strict=True):
        batch["shift_labels"].fill_(-1)
        plain.assert_identical(batch["input_ids"], original["input_ids"])
        batch["input_ids"].fill_(-1)
    plain.assert_identical(examples, before)
    plain.assert_identical(list(loader), untouched)


@pytest.mark.parametrize(
    ("example", "message"),
    [
        ("some text", "dict with input_ids, not a str"),
        ({"text": "a"}, "has text but no input_ids"),
        ({"input_ids": [1, 2, 3], "labels": [1, 2]}, "3 input_ids but 2 labels"),
        ({"input_ids": torch.tensor([[1, 2, 3]])}, r"input_ids has shape \[1, 3\]"),
        ({"input_ids": [1, 2], "pixel_values": torch.ones(3, 2, 2)}, "has pixel_values, which CausalLM does not pass"),
        ({"input_ids": [1, 2], "labels": 1}, r"labels has shape \[\]"),
    ],
)
def test_a_malformed_example_is_refused(example, message):
    with pytest.raises(tk.ToolkitError, match=message):
        OBJECTIVE.collate([example])


def test_only_a_field_that_the_model_would_use_is_refused():
    model, objective = models.gpt2(), tk.CausalLM()
    row = {"input_ids": [5, 6, 7], "id": 3, "text": "a", "weight": 0.5, "token_type_ids": [0] * 3, "pixel_values": None}
    objective.check(model, [row])
    torch.testing.assert_close(objective(model, objective.collate([row])).sums[0], plain.summed_loss(model, row)[0])
    for name, value in {"token_type_ids": [0, 1, 1], "encoder_hidden_states": torch.ones(2, 16)}.items():
        with pytest.raises(tk.ToolkitError, match=name):
            objective.check(model, [row | {name: value}])


def test_a_subclass_may_pass_further_fields_to_the_model():
    class WithTypes(tk.CausalLM):
        def collate(self, examples):
            return super().collate(examples) | {"types": torch.tensor([row["token_type_ids"] for row in examples])}

        def model_output(self, model, batch, **options):
            return super().model_output(model, batch, token_type_ids=batch["types"], **options)

    model, objective, row = models.gpt2(), WithTypes(), {"input_ids": [5, 6, 7], "token_type_ids": [0, 1, 1]}
    objective.check(model, [row])
    inputs = {name: torch.tensor([value]) for name, value in row.items()}
    expected = 2 * model(**inputs, labels=inputs["input_ids"]).loss
    torch.testing.assert_close(objective(model, objective.collate([row])).sums[0], expected)


def test_a_diverged_models_perplexity_is_infinite():
    assert OBJECTIVE.metrics(tk.Scores(1000.0, 1, 1)) == {"perplexity": math.inf}


def test_a_function_that_would_never_be_called_is_refused():
    with pytest.raises(TypeError, match="loss_fn"):
        tk.CausalLM(loss_fn=lambda model, batch: None)
