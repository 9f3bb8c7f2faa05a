"""Real architectures made tiny, and rows of uneven length. The same arguments give the same weights."""

import random

import torch
import transformers
from transformers import BertForMaskedLM, GPT2LMHeadModel, LlamaForCausalLM, MixtralForCausalLM

VOCABULARY = 64
SHAPE = {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
SHAPE |= {"num_attention_heads": 2, "initializer_range": 0.2}  # large enough for wrong weighting to show


def build(cls, config, seed=0):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return cls(config)


def llama(dropout=0.0, seed=0, **options):
    config = transformers.LlamaConfig(**SHAPE | {"attention_dropout": dropout} | options)
    return build(LlamaForCausalLM, config, seed)


def shallow(dropout=0.0):
    """A Llama with one block, for tests of the run's folder, where saving takes time for each tensor."""
    return llama(dropout, num_hidden_layers=1)


def gpt2(dropout=0.0, seed=0, **options):
    """Its embeddings are tied to its head."""
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    shape = {"vocab_size": VOCABULARY, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 64}
    config = transformers.GPT2Config(**shape | rates | {"bos_token_id": 1, "eos_token_id": 1} | options)
    return build(GPT2LMHeadModel, config, seed)


def mixtral(seed=0, **options):
    experts = {"num_key_value_heads": 2, "num_local_experts": 4, "router_aux_loss_coef": 0.5}
    return build(MixtralForCausalLM, transformers.MixtralConfig(**SHAPE | experts | options), seed)


def bert(dropout=0.0, seed=0, **options):
    rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    return build(BertForMaskedLM, transformers.BertConfig(**SHAPE | rates | options), seed)


def rows(count, seed=0, lengths=None):
    """Examples of 2 to 24 tokens, each with its place as `id`."""
    draw = random.Random(seed)
    lengths = lengths or [draw.randint(2, 24) for _ in range(count)]
    return [{"id": i, "input_ids": [draw.randrange(5, VOCABULARY) for _ in range(n)]} for i, n in enumerate(lengths)]


class WordPieces:
    """All that MaskedLM asks of a tokenizer."""

    mask_token_id, pad_token_id, all_special_ids = 4, 0, range(5)

    def __len__(self):
        return VOCABULARY
