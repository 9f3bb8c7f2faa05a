"""Packed documents, and the trial that finds out whether a model keeps them apart."""

import pytest
import torch
import transformers
from torch import nn

import toolkit as tk
from tests.support import models, plain

OBJECTIVE = tk.CausalLM()
A, OTHER_A, B = [5, 6, 7], [20, 21, 22], [8, 9, 10, 11, 12]
POSITIONS = [0, 1, 2, 0, 1, 2, 3, 4]
PACKED = {"input_ids": A + B, "position_ids": POSITIONS}
SMALL = models.SHAPE | {"num_key_value_heads": 2, "head_dim": 8, "ffn_dim": 32, "word_embed_proj_dim": 16}
SMALL |= {"pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 2, "init_std": 0.2}


def tiny(kind, attention=None, auto=transformers.AutoModelForCausalLM, **options):
    usual = transformers.AutoConfig.for_model(kind).to_dict() | transformers.CONFIG_MAPPING[kind].attribute_map
    config = transformers.AutoConfig.for_model(kind, **{n: v for n, v in SMALL.items() if n in usual} | options)
    torch.manual_seed(0)
    return auto.from_config(config, attn_implementation=attention).eval()


def logits_scored(model, example):
    seen = []
    with model.register_forward_hook(lambda _module, _inputs, output: seen.append(output.logits[0])):
        OBJECTIVE(model, OBJECTIVE.collate([example, {"input_ids": [5] * 11}]))  # so that it is padded too
    return seen[0][: len(example["input_ids"])]


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("kind", ["llama", "qwen3", "gpt2"])
def test_a_packed_document_gets_the_logits_that_it_gets_alone(kind, attention):
    """D5."""
    model = tiny(kind, attention)
    after_a = logits_scored(model, PACKED | {"attention_mask": [1] * 8})[3:]
    plain.assert_identical(logits_scored(model, PACKED | {"input_ids": OTHER_A + B})[3:], after_a)
    torch.testing.assert_close(after_a, model(torch.tensor([B])).logits[0])
    assert OBJECTIVE.keeps_documents_apart(model)


def test_no_target_crosses_from_one_packed_document_to_the_next():
    """D5."""
    for example in (PACKED, PACKED | {"labels": A + B}):
        assert OBJECTIVE.collate([example])["shift_labels"].tolist() == [[6, 7, -100, 9, 10, 11, 12, -100]]


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gpt2"])
def test_transformers_keeps_documents_apart_only_without_a_cache_and_a_mask(kind):
    model = tiny(kind)

    def leaks(**options):
        first, second = (
            model(torch.tensor([a + B]), position_ids=torch.tensor([POSITIONS]), **options).logits[0, 3:]
            for a in (A, OTHER_A)
        )
        return not torch.equal(first, second)

    assert not leaks(use_cache=False)
    assert leaks(use_cache=True)
    assert leaks(use_cache=False, attention_mask=torch.ones(1, 8, dtype=torch.long))


def test_transformers_own_loss_scores_the_token_across_the_boundary():
    ids = torch.tensor([A + B])
    output = tiny("llama")(ids, position_ids=torch.tensor([POSITIONS]), labels=ids, use_cache=False)
    torch.testing.assert_close(output.loss, nn.functional.cross_entropy(output.logits[0, :-1], ids[0, 1:]))


APART = ["gemma2", "gpt_neox", "opt", "falcon", "mixtral", "phi", "mistral", "cohere"]


@pytest.mark.parametrize("kind", [*APART, "bloom", "mamba", "mpt", "rwkv", "roberta"])
def test_packing_is_refused_exactly_where_it_would_change_the_loss(kind):
    """D5. RoBERTa does not leak, but numbers its positions from 2."""
    model = tiny(kind, **({"is_decoder": True} if kind == "roberta" else {}))
    examples = [{"input_ids": A}, {"input_ids": B}]
    alone = torch.stack([plain.summed_loss(model, example)[0] for example in examples])
    torch.testing.assert_close(OBJECTIVE(model, OBJECTIVE.collate(examples)).sums, alone)
    OBJECTIVE.check(model, examples)

    packed = OBJECTIVE(model, OBJECTIVE.collate([PACKED])).sums[0]
    is_apart = torch.allclose(packed, alone.sum(), rtol=1e-6, atol=0)
    assert is_apart == (kind in APART) or kind in ("opt", "falcon")  # these two leak in older transformers
    assert OBJECTIVE.keeps_documents_apart(model) == is_apart
    if not is_apart:
        with pytest.raises(tk.ToolkitError, match="--packing none"):
            OBJECTIVE.check(model, [PACKED])


def test_an_encoder_is_refused():
    with pytest.raises(tk.ToolkitError, match=r"see later ones.*--objective mlm"):
        OBJECTIVE.check(tiny("bert"), [{"input_ids": A}])


def test_the_trial_works_on_a_frozen_model_in_bf16_and_leaves_no_trace():
    model = models.llama(dropout=0.5).requires_grad_(False)
    before = torch.get_rng_state()
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        assert OBJECTIVE.keeps_documents_apart(model)
    assert model.training
    assert not model.get_input_embeddings()._forward_hooks
    assert torch.equal(torch.get_rng_state(), before)


class Homemade(nn.Module):
    """Its table of positions comes first."""

    def __init__(self, causal):
        super().__init__()
        self.places, self.tokens = nn.Embedding(16, 8), nn.Embedding(models.VOCABULARY, 8)
        self.head, self.causal = nn.Linear(8, models.VOCABULARY), causal

    def forward(self, ids):
        x = self.tokens(ids) + self.places(torch.arange(ids.shape[1]))
        return self.head(nn.functional.scaled_dot_product_attention(x, x, x, is_causal=self.causal))


def test_a_plain_module_is_judged_by_what_it_does():
    OBJECTIVE.check(Homemade(causal=True), [{"input_ids": A}])
    assert not OBJECTIVE.keeps_documents_apart(Homemade(causal=True))
    with pytest.raises(tk.ToolkitError, match="see later ones"):
        OBJECTIVE.check(Homemade(causal=False), [{"input_ids": A}])


def test_a_model_that_cannot_run_on_ids_is_named():
    with pytest.raises(tk.ToolkitError, match="Linear failed on a trial batch"):
        OBJECTIVE.check(nn.Linear(3, 3), [{"input_ids": A}])


def test_padding_after_packed_documents_leaves_gemma_3ns_gradient_finite():
    """Its padding token's embedding is zero, and it takes the square root of each hidden state's mean square."""
    options = {"vocab_size_per_layer_input": models.VOCABULARY, "hidden_size_per_layer_input": 4, "laurel_rank": 2}
    options |= {"num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.0] * 2, "pad_token_id": 0}
    model = tiny("gemma3n_text", layer_types=["sliding_attention", "full_attention"], **options)
    documents = [{"input_ids": ids} for ids in (A, B, OTHER_A)]
    expected = sum(plain.summed_loss(model, document)[0] for document in documents)
    found = OBJECTIVE(model, OBJECTIVE.collate([PACKED, documents[2] | {"position_ids": [0, 1, 2]}])).sums.sum()
    gradients = (torch.autograd.grad(loss, list(model.parameters()), allow_unused=True) for loss in (found, expected))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
