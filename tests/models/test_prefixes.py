"""Beginnings that rows share are run once, and each row gets what it would get alone."""

import random

import peft
import pytest
import torch

import toolkit as tk
from tests.models.test_lm_loss import assert_same_gradients
from tests.models.test_unpadding import DECODERS, SHARES, watch_tokens
from tests.support import models, plain
from tests.support.fast import checked
from tests.support.processes import launch
from toolkit.models.attention import Sequences, shared_prefix_indices
from toolkit.run.compiling import OPTIONS

SYSTEM = [11, 12, 13]
BEGIN_ALIKE = [[20, 21, 22, 23, 24], [30, 31], [20, 21, 40, 41, 42, 43, 44, 45, 46, 47], [30, 31], [20, 21, 22]]
ROWS = [{"input_ids": SYSTEM + ids} for ids in BEGIN_ALIKE]


def beginnings(rows):
    return [tuple(ids[: place + 1]) for ids in rows for place in range(len(ids))]


def test_two_tokens_have_one_copy_exactly_if_their_rows_agree_up_to_there():
    draw = random.Random(0)
    for _ in range(200):
        rows = [draw.choices(range(2), k=draw.randint(1, 5)) for _ in range(draw.randint(1, 6))]
        tokens = torch.tensor([row + [0] * (5 - len(row)) for row in rows])
        copies = shared_prefix_indices(tokens, torch.arange(5) < torch.tensor([[len(row)] for row in rows])).tolist()
        own = beginnings(rows)
        assert [own[place] for place in copies] == own
        assert len(set(copies)) == len(set(own))


def tokens_run(model):
    """In the first block, by a pass whose losses and gradient are checked."""
    objective = tk.CausalLM()
    checked(objective, model.train(), ROWS)
    expected, seen = torch.stack([plain.summed_loss(model, row)[0] for row in ROWS]), watch_tokens(model)
    with objective.fast_paths.in_training():
        sums = objective(model, objective.collate(ROWS)).sums
        torch.testing.assert_close(sums, expected)
        assert_same_gradients(model, sums @ SHARES, expected @ SHARES)
    return seen[0][1]


@pytest.mark.parametrize("kind", DECODERS)
def test_each_distinct_beginning_is_run_once(kind):
    model = models.gpt2() if kind == "gpt2" else DECODERS[kind]()  # with no dropout
    assert tokens_run(model) == len(set(beginnings(row["input_ids"][:-1] for row in ROWS)))


def with_hook():
    model = models.llama()
    model.get_input_embeddings().register_forward_hook(lambda *_: None)
    return model


def with_adapter_dropout():
    return peft.get_peft_model(models.llama(), peft.LoraConfig(lora_dropout=1e-12, init_lora_weights=False))


@pytest.mark.parametrize("build", [with_hook, with_adapter_dropout, lambda: models.llama(dropout=1e-12)])
def test_nothing_is_shared_where_equal_rows_may_get_different_noise(build):
    assert tokens_run(build()) == sum(len(row["input_ids"]) - 1 for row in ROWS)


def test_the_two_sides_of_a_pair_share_their_prompt():
    model, objective = models.llama(), tk.DPO(beta=1.0)
    prompts = [row["input_ids"] for row in models.rows(2, lengths=[9, 6])]
    replies = {"chosen": [1, 2, 3], "rejected": [4, 3]}
    pairs = [
        {side: {"input_ids": ids + reply, "labels": [-100] * len(ids) + reply} for side, reply in replies.items()}
        | {"reference": [0.0, 0.0]}
        for ids in prompts
    ]
    checked(objective, model, pairs)
    expected = -torch.stack([plain.summed_loss(model, pair[side])[0] for pair in pairs for side in replies])
    seen = watch_tokens(model)
    with objective.fast_paths.in_training():
        found = objective(model, objective.collate(pairs)).predictions.flatten()
    torch.testing.assert_close(found, expected)
    assert seen == [(1, 9 + 6 + 2 * (2 + 1))]


@pytest.mark.parametrize("build", [models.llama, models.mixtral, lambda: models.mixtral(output_router_logits=True)])
def test_a_batch_that_the_user_makes_gets_the_plain_result(build):
    model, objective = build().train(), tk.CausalLM()
    checked(objective, model, ROWS)
    batch = tk.CausalLM().collate(ROWS) | {"lengths": torch.ones(5, dtype=torch.long)}
    expected = objective(model, batch)
    with objective.fast_paths.in_training():
        found = objective(model, batch)
        torch.testing.assert_close(objective(model.eval(), objective.collate(ROWS)).sums, expected.sums)
    torch.testing.assert_close((found.sums, found.penalty), (expected.sums, expected.penalty))


def compiled_gradients():
    torch.set_num_threads(2)
    tokens = torch.cat([torch.zeros(4, 24), torch.arange(4)[:, None].expand(4, 200)], 1).long()
    sequences = Sequences.of(tokens >= 0, None, tokens.device, tokens)
    held, upstream = torch.randn(1, len(sequences.distinct), 9, 64, requires_grad=True), torch.randn(1, 896, 9, 64)
    repeated = torch.compile(sequences.repeated, dynamic=True, **OPTIONS)
    return {torch.autograd.grad(repeated(held), held, upstream)[0].numpy().tobytes() for _ in range(100)}


@pytest.mark.slow
def test_compiled_code_adds_up_the_copies_gradients_in_one_order():
    assert [*map(len, launch(1, compiled_gradients))] == [1]
