"""What would make a result depend on the layout is avoided, refused or named before training."""

import weakref

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import toolkit as tk
from tests.support import models, tasks
from tests.support.architectures import tiny_models
from tests.support.processes import launch
from tests.support.runs import TRAIN, settings

POINTS = list(torch.randn(12, 4, generator=torch.Generator().manual_seed(0)))


def network(middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), middle, nn.Linear(4, 4))


def distance(model, batch):
    return (model(batch) - batch).square().sum(1)


def in_batch_negatives(model, batch):
    return F.cross_entropy(model(batch) @ batch.T, torch.arange(len(batch)), reduction="none")


def mean_of_in_batch_negatives(model, batch):
    return tk.Loss.from_mean(in_batch_negatives(model, batch).mean(), len(batch))


def mean_with_the_wrong_count(model, batch):
    weights = batch[:, 0].abs()
    return tk.Loss.from_mean((distance(model, batch) * weights).sum() / weights.sum(), len(batch))


def not_yet_callable(model, batch):
    raise NameError("run")


def with_penalty(model, batch):
    return tk.Loss(distance(model, batch), penalty=model(batch).mean(0).square().sum())


def with_noise(model, batch):
    return distance(model, batch + torch.randn_like(batch))


@pytest.mark.parametrize(
    ("middle", "loss", "depends"),
    [
        (nn.Tanh(), in_batch_negatives, True),
        (nn.Tanh(), mean_of_in_batch_negatives, True),
        (nn.Tanh(), mean_with_the_wrong_count, True),
        (nn.BatchNorm1d(4), distance, True),
        (nn.Sequential(nn.Dropout(0.5), nn.BatchNorm1d(4)), distance, True),
        (nn.Tanh(), not_yet_callable, False),
        (nn.Tanh(), lambda model, batch: (model(batch) @ batch.T).topk(2).values[:, 1], True),
        (nn.Tanh(), with_penalty, True),
        (nn.Tanh(), with_noise, True),
        (nn.Dropout(0.5), distance, False),
        (nn.RReLU(), distance, False),
        (nn.BatchNorm1d(4).eval(), distance, False),
    ],
)
def test_one_note_says_that_the_result_depends_on_the_micro_batch(tmp_path, capsys, middle, loss, depends):
    tk.Run(network(middle), POINTS, loss, settings(tmp_path))
    assert capsys.readouterr().err.count("depends on the micro-batch size") == depends


class MeanOverPadding(tk.Objective):
    def collate(self, examples):
        return nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in examples], batch_first=True)

    def __call__(self, model, batch):
        return model(batch).mean(1).square().sum(1)


def test_a_users_loss_that_sees_padding_is_named(tmp_path, capsys):
    run = tk.Run(nn.Embedding(64, 4), TRAIN, MeanOverPadding(), settings(tmp_path))
    assert "Mask out padding" in "".join(capsys.readouterr())
    assert run.settings.micro_batch_size == 2


def test_an_objective_that_relies_on_harmless_padding_runs_without_any(tmp_path):
    objective = MeanOverPadding()
    objective.pads = True
    model = nn.Embedding(64, 4)
    alone = [model(torch.tensor(row["input_ids"])).mean(0).square().sum().item() for row in TRAIN]
    with pytest.raises(tk.ToolkitError, match="--micro-batch-size 1"):
        tk.Run(model, TRAIN, objective, settings(tmp_path, batch_size=len(TRAIN), micro_batch_size=8))
    run = tk.Run(model, TRAIN, objective, settings(tmp_path, batch_size=len(TRAIN), micro_batch_size=None))
    assert run.backward(next(iter(run))).loss == pytest.approx(sum(alone) / len(alone), abs=1e-6)


class MaskedInside(MeanOverPadding):
    pads = True

    def __call__(self, model, batch):
        return self.whole_batch(lambda rows, real: (rows.sum(2) * real).sum(1), model(batch), batch > 0)


def test_padding_that_the_whole_batchs_function_masks_is_no_alarm(tmp_path):
    assert tk.Run(nn.Embedding(64, 4), TRAIN, MaskedInside(), settings(tmp_path)).settings.micro_batch_size == 2


def test_a_head_that_reads_the_last_position_is_padded_on_the_left(tmp_path):
    shape = {"vocab_size": 64, "d_model": 16, "n_layer": 2, "n_head": 2, "d_inner": 32, "initializer_range": 0.2}
    config = transformers.XLNetConfig(**shape, dropout=0.0, summary_last_dropout=0.0)
    model = models.build(transformers.XLNetForSequenceClassification, config)
    rows = [row | {"label": row["id"] % 2} for row in TRAIN]
    losses = [model(torch.tensor([row["input_ids"]]), labels=torch.tensor([row["label"]])).loss for row in rows]
    torch.stack(losses).mean().backward()
    expected = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}

    objective = tk.Classification(models.WordPieces(), ["no", "yes"], "single_label")
    run = tk.Run(model, rows, objective, settings(tmp_path, batch_size=len(rows), micro_batch_size=16))
    window = next(iter(run))
    run.backward(window)
    assert max(len(batch["input_ids"]) for batch in window) > 1
    torch.testing.assert_close({name: model.get_parameter(name).grad for name in expected}, expected, rtol=0, atol=1e-5)


LABELLED = [row | {"label": row["id"] % 2} for row in models.rows(6, lengths=[15, 11, 8, 5, 13, 6])]


def classifier(kind):
    """As in a pretrained model, the padding token's embedding is not zero."""
    model = next(tiny_models(kind, transformers.AutoModelForSequenceClassification))()
    model.get_input_embeddings().weight.data[0].normal_(0, 0.02)
    return model, tk.Classification(models.WordPieces(), ["no", "yes"], "single_label")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("kind", ["mobilebert", "convbert", "fnet", "nystromformer"])
def test_a_model_that_mixes_padding_into_its_tokens_is_never_padded(tmp_path, kind, precision):
    model, objective = classifier(kind)
    if precision == "bf16":
        model.base_model.requires_grad_(False).bfloat16()
    with pytest.raises(tk.ToolkitError, match="--micro-batch-size 1"):
        tk.Run(model, LABELLED, objective, settings(tmp_path, precision=precision, micro_batch_size=2))
    assert not list(tmp_path.iterdir())
    run = tk.Run(model, LABELLED, objective, settings(tmp_path, precision=precision, micro_batch_size=None))
    assert run.settings.micro_batch_size == 1


def test_a_padding_embedding_that_is_zero_counts_only_if_training_will_change_it(tmp_path):
    """A masked language model's output layer shares the embeddings, and trains every row."""
    options = settings(tmp_path, micro_batch_size=None)
    model, objective = classifier("mobilebert")
    model.get_input_embeddings().weight.data[0] = 0
    assert tk.Run(model, LABELLED, objective, options).settings.micro_batch_size > 1
    model = next(tiny_models("mobilebert", transformers.AutoModelForMaskedLM))()
    model.get_input_embeddings().weight.data[0] = 0
    assert tk.Run(model, TRAIN, tk.MaskedLM(models.WordPieces()), options).settings.micro_batch_size == 1
    assert not model.get_input_embeddings().weight[0].any()


def half_model():
    """Frozen in bf16 under an adapter. Its large logits make rounding count, and its layers round by the shape."""

    class RoundedByShape(nn.Linear):
        def forward(self, hidden):
            result = super().forward(hidden)
            return result * (1 + 4 * (hidden.shape[:2].numel() % 5) * torch.finfo(result.dtype).eps)

    model = models.llama(initializer_range=1.0).bfloat16()
    for block in model.model.layers:
        block.mlp.down_proj.__class__ = RoundedByShape
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM"))


def size_and_first_loss(folder, **changes):
    rows = [row | {"labels": [-100] * (len(row["input_ids"]) - 1) + row["input_ids"][-1:]} for row in LABELLED]
    model = half_model()
    run = tk.Run(model, rows, tk.CausalLM(), settings(folder, precision="bf16", micro_batch_size=3, **changes))
    assert {weight.dtype for weight in model.parameters() if not weight.requires_grad} == {torch.bfloat16}
    return run.settings.micro_batch_size, run.step(next(iter(run))).loss


def test_rounding_in_bf16_changes_no_setting_and_no_fast_path(tmp_path, capsys):
    assert size_and_first_loss(tmp_path)[0] == 3
    notes = capsys.readouterr().err
    assert "padding" not in notes
    assert "micro-batch size" not in notes


def padding_found_when_sharded(folder):
    model, objective = classifier("mobilebert")
    model.base_model.requires_grad_(False).bfloat16()
    run = tk.Run(
        model, LABELLED, objective, settings(folder / "a", precision="bf16", micro_batch_size=None, shard=True)
    )
    return run.settings.micro_batch_size, size_and_first_loss(folder / "b", shard=True)


@pytest.mark.slow
def test_a_sharded_model_is_tried_in_fp32_too(tmp_path):
    whole = launch(2, size_and_first_loss, tmp_path / "whole")
    assert launch(2, padding_found_when_sharded, tmp_path) == [(1, pytest.approx(found)) for found in whole]


def test_a_trial_holds_no_second_copy_of_the_weights(tmp_path, monkeypatch):
    model, linear, copies, most = half_model(), F.linear, weakref.WeakValueDictionary(), []
    own = set(model.parameters())

    def watched(hidden, weight, *rest):
        if weight not in own:
            copies[id(weight)] = weight
            most.append(len(copies))
        return linear(hidden, weight, *rest)

    monkeypatch.setattr(F, "linear", watched)
    tk.Run(model, TRAIN, tk.CausalLM(), settings(tmp_path, precision="bf16"))
    assert max(most) == 1


@pytest.mark.parametrize("job", ["predict", "eval_only"])
def test_such_a_model_is_not_padded_to_predict_or_to_score(tmp_path, job):
    shape = {"embedding_size": 8, "hidden_size": 16, "intra_bottleneck_size": 16, "intermediate_size": 16}
    config = transformers.MobileBertConfig(**shape | tasks.IDS, num_hidden_layers=1, initializer_range=0.3)
    config.id2label = dict(enumerate(["no", "maybe", "yes"]))
    model = models.build(transformers.MobileBertForSequenceClassification, config).eval()
    model.get_input_embeddings().weight.data[config.pad_token_id].normal_()
    records = tasks.records("classify", 6)
    values = {"model": tasks.save_model("classify", tmp_path / "base", model), "output_dir": tmp_path / "out"}
    data = [tasks.write_jsonl(tmp_path / "rows.jsonl", records)]
    values |= {"precision": "fp32"} | ({"predict": data} if job == "predict" else {job: True, "eval_data": data})
    with pytest.raises(tk.ToolkitError, match="--micro-batch-size 1"):
        tasks.run("classify", values, micro_batch_size=4)
    tasks.run("classify", values)
    ids = (torch.tensor([tasks.tokenizer("<s> $A </s>").encode(record["text"])]) for record in records)
    expected = [model(row).logits.softmax(1).max().item() for row in ids]
    lines = tasks.read_jsonl(tmp_path / "out" / "predictions.jsonl")
    found = [max(line["probabilities"].values()) if job == "predict" else line["probability"] for line in lines]
    assert found == pytest.approx(expected, abs=1e-5)
