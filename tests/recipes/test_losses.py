"""The `loss` that a language-model recipe shows is the library's default, and editing it changes the run."""

import math

import pytest
import torch
from transformers import LlamaForSequenceClassification

import toolkit as tk
from recipes import distill, finetune, grpo, preference, pretrain, reward, seq2seq
from tests.support import models, plain, tasks
from tests.support.text import EOS, byte_tokenizer

ROWS = [{"input_ids": ids, "labels": [-100, *ids[1:]]} for ids in ([5, 6, 7, 8], [5, 9], [7, 8, 9])]
PAIRS = [{"chosen": ROWS[n], "rejected": ROWS[n + 1], "reference": [-9.0, -7.0]} for n in range(2)]
ROLLOUTS = [
    {"prompt_ids": [5, 6], "completion_ids": ids, "advantage": advantage, "sampled": [-5.5] * len(ids)}
    | {"rewards": {"exact_match": 1.0}}
    for ids, advantage in (([7, 8, 9], 1.0), ([9], -1.0), ([8, 7, 7, 9], 0.0))
]


def objective_for(recipe, **loss):
    """Return an objective, a model and examples. A given `loss` takes what the recipe's does."""
    tokenizer = tasks.chat_tokenizer()
    other = tasks.decoder(initializer_range=0.4)

    def bound(settings):
        return {name: lambda *tensors, own=own: own(*tensors, settings=settings) for name, own in loss.items()}

    if recipe == "pretrain":
        return tk.CausalLM(**loss), tasks.decoder(), ROWS
    if recipe == "mlm":
        return tk.MaskedLM(byte_tokenizer(mask_token="<mask>"), **loss), tasks.encoder(), ROWS
    if recipe == "finetune":
        return tk.Replies(tokenizer, [EOS], **loss), tasks.decoder(), ROWS
    if recipe == "seq2seq":
        return tk.Seq2Seq(tasks.tokenizer(), **loss), tasks.encoder_decoder(), ROWS
    if recipe == "preference":
        return tk.DPO(0.3, **bound(preference.Settings(beta=0.3))), tasks.decoder(), PAIRS
    if recipe == "reward":
        config = tasks.decoder(num_labels=1, pad_token_id=EOS).config
        return tk.BradleyTerry(tokenizer, **loss), models.build(LlamaForSequenceClassification, config), PAIRS
    if recipe == "distill":
        settings = tk.DistillSettings(temperature=2, divergence="reverse")
        return tk.Distillation(tokenizer, [EOS], settings, other, **bound(settings)), tasks.decoder(), ROWS
    settings = tk.GRPOSettings(beta=0.3)
    return tk.GRPO(tokenizer, [EOS], settings, other, **bound(settings)), tasks.decoder(), ROLLOUTS


def scored(recipe, **loss):
    objective, model, examples = objective_for(recipe, **loss)
    torch.manual_seed(0)
    return objective(model.train(), objective.collate(examples))


LOSSES = {"pretrain": pretrain.loss, "mlm": pretrain.loss, "finetune": finetune.loss, "seq2seq": seq2seq.loss}
LOSSES |= {"preference": preference.loss, "distill": distill.loss, "grpo": grpo.loss, "reward": reward.loss}


@pytest.mark.parametrize("recipe", LOSSES)
def test_a_recipes_loss_is_the_default_and_an_edited_one_is_used(recipe):
    def doubled(*tensors, **settings):
        found = LOSSES[recipe](*tensors, **settings)
        return found | {"loss": 2 * found["loss"]} if recipe == "distill" else found._replace(sums=2 * found.sums)

    default = scored(recipe)
    shown = scored(recipe, loss=LOSSES[recipe])
    plain.assert_identical((shown.sums, shown.counts), (default.sums, default.counts))
    if recipe in ("distill", "grpo"):
        plain.assert_identical(shown.terms, default.terms)
    assert default.sums.any()
    torch.testing.assert_close(scored(recipe, loss=doubled).sums, 2 * default.sums)


def test_perplexity_stays_that_of_the_cross_entropy_when_the_loss_is_edited(tmp_path, monkeypatch):
    monkeypatch.setattr(finetune, "loss", lambda losses, is_target: tk.Loss(3 * losses.sum(1), is_target.sum(1)))
    results = tasks.run("finetune", tasks.workplace("finetune", tmp_path), steps=1, samples=0)
    assert results["eval_perplexity"] == pytest.approx(math.exp(results["eval_loss"] / 3), rel=1e-5)
    assert not [name for name in results if "cross_entropy" in name]


def test_an_edited_loss_that_depends_on_the_micro_batch_is_noticed(tmp_path, capsys):
    objective = tk.CausalLM(loss=lambda losses, is_target: losses.sum(1) / is_target.sum())
    settings = tk.Settings(steps=1, batch_size=4, micro_batch_size=2, output_dir=tmp_path)
    tk.Run(models.llama(), models.rows(8), objective, settings).fit()
    assert "depends on" in capsys.readouterr().err


def test_a_completion_with_no_advantage_is_run_if_the_edited_loss_needs_it():
    def likelihood(policy, sampled, reference, advantages, mask):
        return tk.Loss(-(policy * mask).sum(1), mask.sum(1))

    model = tasks.decoder()
    objective = tk.GRPO(tasks.chat_tokenizer(), [EOS], tk.GRPOSettings(), loss=likelihood)
    loss = objective(model, objective.collate(ROLLOUTS))
    tied = {"input_ids": [5, 6, 8, 7, 7, 9], "labels": [-100, -100, 8, 7, 7, 9]}
    torch.testing.assert_close(loss.sums[2], plain.summed_loss(model, tied)[0])
