"""The loss without the logits, against the model's own logits."""

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import toolkit as tk
from tests.support import models, plain, tasks
from tests.support.fast import checked
from tests.tasks.test_decoders import tiny
from toolkit.models import lm_loss

ROWS = [row | {"labels": [-100] * 2 + row["input_ids"][2:]} for row in models.rows(5, lengths=[9, 2, 17, 5, 12])]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """Several blocks and a short last one, of which some are kept and some computed again."""
    for name, value in {"ALIGNMENT": 12, "CPU_BLOCK": 1, "CPU_HALF_BLOCK": 1, "CPU_KEPT": 1000}.items():
        monkeypatch.setattr(lm_loss, name, value)


def lora(*targets, **options):
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, **options)
    return peft.get_peft_model(tiny("llama"), config)


def biased():
    model = tiny("phi")
    nn.init.normal_(model.lm_head.bias)
    return model


class Tempered(transformers.LlamaForCausalLM):
    """Its temperature does nothing as yet, but has a gradient."""

    def __init__(self, config):
        super().__init__(config)
        self.temperature = nn.Parameter(torch.ones(1))

    def forward(self, *args, **kwargs):
        output = super().forward(*args, **kwargs)
        output.logits = output.logits / self.temperature
        return output


class SharperInTraining(transformers.LlamaForCausalLM):
    def forward(self, *args, **kwargs):
        output = super().forward(*args, **kwargs)
        output.logits = output.logits * (2 if self.training else 1)
        return output


def shifted():
    config = transformers.BartConfig(vocab_size=262, d_model=16, encoder_layers=1, decoder_layers=1, dropout=0.0)
    model = models.build(transformers.BartForConditionalGeneration, config)
    model.final_logits_bias.normal_()
    return model


FAST = {
    "llama": lambda: tiny("llama"),
    "tied": lambda: tiny("gpt2"),
    "capped": lambda: tiny("gemma2", final_logit_softcapping=0.5),
    "scaled": lambda: tiny("cohere", logit_scale=0.3),
    "divided": lambda: tiny("granite", logits_scaling=7.0),
    "biased": biased,
    "lora": lambda: lora("q_proj", "v_proj"),
}
PLAIN = {
    "lora on the head": lambda: lora("q_proj", "lm_head"),
    "a weight after the head": lambda: models.build(Tempered, models.llama().config),
    "other logits in training": lambda: models.build(SharperInTraining, models.llama().config),
    "compiled": lambda: torch.compile(tiny("llama"), backend="eager"),
}


@pytest.fixture
def calls(monkeypatch):
    """The number of positions in each use of the fast path."""
    seen, real = [], lm_loss._CrossEntropy.apply
    monkeypatch.setattr(lm_loss._CrossEntropy, "apply", lambda *args: seen.append(len(args[0])) or real(*args))
    return seen


def gradients(model, loss):
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    return dict(zip(weights, torch.autograd.grad(loss, list(weights.values()), materialize_grads=True), strict=True))


def assert_same_gradients(model, loss, expected):
    """To 1e-5 of the largest entry, since small ones are differences of large ones."""
    found, expected = gradients(model, loss), gradients(model, expected)
    torch.testing.assert_close(
        found, expected, rtol=0, atol=1e-5 * max(g.abs().max() for g in expected.values()).item()
    )


@pytest.mark.parametrize("kind", FAST | PLAIN)
def test_loss_and_gradients_are_those_of_the_models_own_logits(kind, calls, capsys):
    model, objective, shares = (FAST | PLAIN)[kind]().eval(), tk.CausalLM(), torch.tensor([1, 3, -2, 0, 0.5])
    checked(objective, model, ROWS)
    loss = objective(model, objective.collate(ROWS))
    own = getattr(model, "_orig_mod", model)
    expected = torch.stack([plain.summed_loss(own, row)[0] for row in ROWS])
    torch.testing.assert_close(loss.sums, expected)
    assert_same_gradients(own, loss.sums @ shares, expected @ shares)
    assert calls == ([35] if kind in FAST else [])
    assert capsys.readouterr().err.count("Note: the loss without the logits does not suit") == (kind in PLAIN)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_as_close_to_fp32_as_the_plain_computation(dtype):
    draw = torch.Generator().manual_seed(0)
    hidden, weight = torch.randn(40, 16, generator=draw), torch.randn(200, 16, generator=draw).requires_grad_()
    targets = torch.randint(200, (40,), generator=draw)

    def errors(losses):
        exact = F.cross_entropy(hidden @ weight.T, targets, reduction="none")
        found, expected = (torch.autograd.grad(each.sum(), weight)[0] for each in (losses, exact))
        return torch.stack([(losses - exact).norm(), (found - expected).norm()])

    with torch.autocast("cpu", dtype):
        fast, _ = lm_loss.BlockwiseLoss(lm_loss.LogitTransform())(hidden.to(dtype), weight, None, targets)
        usual = F.cross_entropy(F.linear(hidden, weight).float(), targets, reduction="none")
    assert fast.dtype == torch.float32
    assert (errors(fast) < 1.1 * errors(usual)).all()


def test_a_hopeless_target_has_a_finite_loss():
    hidden, weight, targets = torch.tensor([[1.0]]), torch.linspace(-500, 500, 50)[:, None], torch.tensor([0])
    losses, guesses = lm_loss.BlockwiseLoss(lm_loss.LogitTransform())(hidden, weight, None, targets, guess=True)
    assert (losses.item(), guesses.item()) == (pytest.approx(1000), 49)


def test_an_encoder_scores_its_masked_positions_alone(calls):
    model, objective = models.bert(), tk.MaskedLM(models.WordPieces(), 0.5)
    nn.init.normal_(model.cls.predictions.decoder.bias)
    checked(objective, model, ROWS)
    batch = objective.collate([objective.augment({"input_ids": row["input_ids"]}, 0) for row in ROWS])
    logits = model(batch["input_ids"], batch["attention_mask"]).logits
    batch["labels"][2] = logits[2].argmax(-1).where(batch["labels"][2] != -100, -100)  # so that some are right
    loss = objective(model, batch)
    expected = F.cross_entropy(logits.mT, batch["labels"], reduction="none").sum(1)
    torch.testing.assert_close(loss.sums, expected)
    assert_same_gradients(model, loss.sums.sum(), expected.sum())
    assert loss.terms["accuracy"].tolist() == (logits.argmax(-1) == batch["labels"]).sum(1).tolist()
    assert calls == [(batch["labels"] != -100).sum()]


@pytest.mark.parametrize(("build", "fast"), [(tasks.encoder_decoder, True), (shifted, False)])
def test_an_encoder_decoder_gets_its_own_loss(build, fast, calls):
    model, objective = build(), tk.Seq2Seq(tasks.tokenizer())
    rows = [{"input_ids": row["input_ids"], "labels": row["input_ids"][:6], "target": "a"} for row in ROWS]
    checked(objective, model, rows)
    batch = objective.collate(rows)
    torch.manual_seed(0)
    loss = objective(model, batch)
    torch.manual_seed(0)
    expected = model(batch["input_ids"], batch["attention_mask"], labels=batch["labels"]).loss
    mean = loss.sums.sum() / loss.counts.sum()
    torch.testing.assert_close((mean, gradients(model, mean)), (expected, gradients(model, expected)))
    assert bool(calls) == fast


def test_a_hook_that_is_added_later_sees_the_logits():
    model, objective, seen = tiny("llama"), tk.CausalLM(), []
    checked(objective, model, ROWS)
    with model.lm_head.register_forward_hook(lambda _layer, _inputs, logits: seen.append(logits.shape)):
        objective(model, objective.collate(ROWS))
    assert seen == [(5, 17, models.VOCABULARY)]


def test_a_label_beyond_the_vocabulary_is_refused():
    model, objective = tiny("llama"), tk.CausalLM()
    checked(objective, model, ROWS)
    with pytest.raises(tk.ToolkitError, match="A label is 64, but the model has 64 tokens"):
        objective(model, objective.collate([{"input_ids": [5, 6], "labels": [5, 64]}]))
