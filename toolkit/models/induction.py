"""Initial weights that give a new preset an induction circuit (Olsson et al., 2022).

Such a circuit continues "A B ... A" with "B". A small model takes about a thousand steps to find it, and its loss stays
high until then. Here it is written into the first two blocks, whose weights then train as any others do.
"""

import math
from typing import Any

import torch

# The values were tuned on the tiny preset.
EMBEDDING_GAIN = 2.0
QUERY_KEY_WEIGHT = 4.0  # Queries and keys are normalised, so this sets how slowly training overwrites the circuit.


@torch.no_grad()
def add_induction_circuit(model: Any) -> Any:
    """Change a preset's decoder, which `init_at_zero` has initialised, in place. Return the model."""
    width = model.config.hidden_size
    size = model.config.head_dim
    identity = torch.eye(size)
    # The circuit uses three parts of the hidden state: a constant, some of the token's own features, and a copy of
    # those features from the previous token.
    constant, own, previous = 0, slice(1, size + 1), slice(-size, None)

    embeddings = model.model.embed_tokens.weight
    model.lm_head.weight.copy_(embeddings * 6.4 / width)  # The head favours a token whose embedding it is given.
    embeddings[:, constant] = math.sqrt(width / 2)
    embeddings *= EMBEDDING_GAIN

    # One head of the first block attends to the previous token. Its query is its key, turned back by one position at
    # the highest rotary frequencies.
    first, second = (block.self_attn for block in model.model.layers[:2])
    angles = model.model.rotary_emb.inv_freq[: size // 8]
    query, key = (heads[0].zero_()[:, : len(angles)] for heads in _queries_and_keys(first))
    key[0, :, constant] = QUERY_KEY_WEIGHT
    query[:, :, constant] = QUERY_KEY_WEIGHT * torch.stack([angles.cos(), -angles.sin()])
    for norm in (first.q_norm, first.k_norm):
        norm.weight.view(2, -1)[:, : len(angles)] = 2  # This sharpens the attention.
    first.v_proj.weight[:size].zero_()[:, own] = 3 * identity
    first.o_proj.weight[previous, :size] = 8 * identity

    # The second block's heads attend to tokens that followed the present one, and copy them. They compare at the lowest
    # frequencies, where distance matters least. Each head compares a random half of the features.
    for query, key in zip(*_queries_and_keys(second), strict=True):
        features = QUERY_KEY_WEIGHT * identity[torch.randperm(size)[: size // 2]].view(2, -1, size)
        query[:, size // 4 :, own] = key[:, size // 4 :, previous] = features
    second.v_proj.weight.zero_().fill_diagonal_(2)
    second.o_proj.weight[:-size, :-size].fill_diagonal_(2)
    return model


def _queries_and_keys(attention: Any) -> list[torch.Tensor]:
    """View both weights as [heads, the two parts of a rotary pair, frequencies from high to low, width]."""
    return [part.weight.unflatten(0, (-1, 2, attention.head_dim // 2)) for part in (attention.q_proj, attention.k_proj)]
