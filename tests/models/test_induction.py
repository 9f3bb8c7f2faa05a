"""A preset's initial weights continue text that repeats, before any training."""

import dataclasses
import math

import pytest
import torch
import transformers

import toolkit as tk
from toolkit.models.induction import add_induction_circuit
from toolkit.models.presets import init_at_zero, preset_config


@pytest.mark.parametrize("name", tk.PRESETS)
def test_the_first_block_looks_one_token_back_and_the_second_at_what_followed_before(name):
    config = preset_config(dataclasses.replace(tk.PRESETS[name], layers=2), masked=False, max_length=None)
    config.update({"vocab_size": 256, "intermediate_size": 8, "tie_word_embeddings": False})
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    ids = torch.randperm(256)[:24].repeat(2)
    with torch.no_grad():
        output = add_induction_circuit(init_at_zero(model))(ids[None], output_attentions=True)

    first, second = (attention[0] for attention in output.attentions)
    assert first[0].argmax(1)[1:].tolist() == list(range(47))
    assert second.mean(0).argmax(1)[25:47].tolist() == list(range(2, 24))
    losses = torch.nn.functional.cross_entropy(output.logits[0, :-1], ids[1:], reduction="none")
    assert losses[:23].mean() == pytest.approx(math.log(256), abs=0.5)
    assert losses[25:].mean() < losses[:23].mean() - 0.1
