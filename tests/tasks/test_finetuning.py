"""Each fine-tuning objective's scores, against a plain computation on its export, one example at a time."""

import math

import numpy as np
import pytest
import sacrebleu
import torch
import torch.nn.functional as F
import transformers
from transformers import AutoModelForSequenceClassification as Classifier

import toolkit as tk
from tests.support import models, tasks
from tests.support.processes import launch
from tests.support.text import BOS, EOS


def trained(name, tmp_path, auto, valid=None, **changes):
    """The results, the export's model and tokenizer, the evaluation records and the predictions."""
    values = tasks.workplace(name, tmp_path) | ({"eval_data": valid} if valid else {})
    results = tasks.run(name, values, **changes)
    export = tmp_path / "run/model"
    loaded = auto.from_pretrained(export).requires_grad_(False), transformers.AutoTokenizer.from_pretrained(export)
    valid = valid or tasks.read_jsonl(values["eval_data"])
    return results, *loaded, valid, tasks.read_jsonl(tmp_path / "run/predictions.jsonl")


@pytest.mark.parametrize("kind", ["llama", "bart decoder", "t5", "bart"])
def test_each_position_is_scored_against_its_own_target_and_counted(kind):
    """L8, L9."""
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    bart = transformers.BartConfig(**tasks.IDS | sizes, init_std=0.2, decoder_start_token_id=EOS)
    builders = {"llama": tasks.decoder, "t5": tasks.encoder_decoder}
    cls = transformers.BartForCausalLM if kind == "bart decoder" else transformers.BartForConditionalGeneration
    model = builders[kind]() if kind in builders else models.build(cls, bart)
    model.train()
    for module in model.modules():  # no dropout, and no generation
        module.training = module is model
    ids, causal = torch.tensor([[5, 6, 7, 8, 9], [9, 5, 8, 6, 7]]), kind in ("llama", "bart decoder")
    objective = tk.Replies(tasks.tokenizer(), [EOS]) if causal else tk.Seq2Seq(tasks.tokenizer())
    loss = objective(model, objective.collate([{"input_ids": r, "labels": r, "target": ""} for r in ids.tolist()]))
    if causal:
        logits, wanted = model(ids).logits[:, :-1], ids[:, 1:]
    else:
        started = F.pad(ids[:, :-1], (1, 0), value=model.config.decoder_start_token_id)
        logits, wanted = model(input_ids=ids, decoder_input_ids=started).logits, ids
    torch.testing.assert_close(loss.sums, F.cross_entropy(logits.mT, wanted, reduction="none").sum(1))
    assert loss.counts.sum() == (8 if causal else 10)


def test_finetune_reports_loss_and_accuracy_on_the_replies(tmp_path, capsys):
    valid = [{"prompt": "ab" * n, "completion": "ka" * (4 - n)} for n in range(1, 4)]
    train = [{"prompt": "ab" * n, "completion": "kaka"} for n in range(1, 9)]
    auto = transformers.AutoModelForCausalLM
    options = {"data": train, "steps": 20, "as_chat": False, "allow_overlap": True}
    results, model, _, _, lines = trained("finetune", tmp_path, auto, valid, **options)
    losses, right = [], []
    for row in valid:
        reply = torch.tensor([*row["completion"].encode(), EOS])
        logits = model(torch.tensor([[BOS, *row["prompt"].encode(), *reply]])).logits[0, -len(reply) - 1 : -1]
        losses.append(F.cross_entropy(logits, reply, reduction="none"))
        right += (logits.argmax(1) == reply).tolist()
    loss = torch.cat(losses).mean().item()
    expected = {"eval_loss": loss, "eval_perplexity": math.exp(loss), "eval_token_accuracy": np.mean(right)}
    assert 0 < np.mean(right) < 1
    assert {name: results[name] for name in expected} == pytest.approx(expected, rel=1e-6)
    assert [line["loss"] for line in lines] == pytest.approx([part.mean().item() for part in losses], rel=1e-5)
    alone = model.generate(torch.tensor([[BOS, *b"ab"]]), max_new_tokens=8, do_sample=False)[0, 3:].tolist()
    assert f"Sample:   {bytes(token for token in alone if token != EOS).decode()}\n" in capsys.readouterr().out


def test_a_chat_export_has_its_template_and_stops_at_the_end_of_a_turn(tmp_path):
    (tmp_path / "own.jinja").write_text(template := "Hi " + tasks.TURNS)
    auto = transformers.AutoModelForCausalLM
    _, model, tokenizer, _, _ = trained("finetune", tmp_path, auto, chat_template=tmp_path / "own.jinja")
    assert tokenizer.chat_template == template
    assert model.generation_config.eos_token_id == [EOS, tokenizer.convert_tokens_to_ids("<end>")]


def test_replies_generated_together_equal_those_generated_alone_up_to_the_last_position():
    model, prompts = tasks.decoder(max_position_embeddings=12).eval(), [[BOS, 5], [BOS, *range(9)], [BOS, 7, 8, 9]]
    tokenizer = tasks.tokenizer()
    alone = [model.generate(torch.tensor([p]), max_new_tokens=min(6, 12 - len(p)))[0, len(p) :] for p in prompts]
    assert tk.Replies(tokenizer, [EOS], 6).generate(model, prompts) == [tokenizer.decode(ids).strip() for ids in alone]


@pytest.mark.slow
@pytest.mark.parametrize("base", [tasks.encoder, tasks.decoder])
def test_classify_reports_what_its_export_predicts(base, tmp_path):
    tasks.save_model("classify", tmp_path / "own", base())
    valid = tasks.records("classify", 30, seed=1)
    options = {"model": tmp_path / "own", "data": valid * 2, "steps": 30, "allow_overlap": True}
    results, model, tokenizer, _, lines = trained("classify", tmp_path, Classifier, valid, **options)
    logits = torch.cat([model(**tokenizer(row["text"], return_tensors="pt")).logits for row in valid])
    true, said = torch.tensor([model.config.label2id[row["label"]] for row in valid]), logits.argmax(1)
    f1 = [
        2 * ((said == n) & (true == n)).sum().item() / ((said == n).sum() + (true == n).sum()).item() for n in range(3)
    ]
    x, y = (F.one_hot(side, 3) - F.one_hot(side, 3).double().mean(0) for side in (said, true))
    expected = {"eval_loss": F.cross_entropy(logits, true), "eval_accuracy": (said == true).float().mean()}
    expected |= {"eval_macro_f1": np.mean(f1), "eval_mcc": (x * y).sum() / (x.norm() * y.norm())}
    assert {name: results[name] for name in expected} == pytest.approx(
        {k: float(v) for k, v in expected.items()}, abs=1e-6
    )
    assert [results["per_class"][name]["f1"] for name in ("maybe", "no", "yes")] == pytest.approx(f1)
    assert [(line["text"], line["prediction"]) for line in lines] == [
        (row["text"], model.config.id2label[n]) for row, n in zip(valid, said.tolist(), strict=True)
    ]


@pytest.mark.parametrize("task", ["regression", "multi_label"])
def test_numbers_and_sets_of_labels_have_transformers_own_loss(task, tmp_path):
    def labelled(rows):
        sets = [[name for name in "ai" if name in row["text"]] for row in rows]
        return [
            r | {"label": len(r["text"]) / 7 if task == "regression" else s} for r, s in zip(rows, sets, strict=True)
        ]

    train, valid = (labelled(tasks.records("classify", 20, seed)) for seed in (0, 1))
    results, model, tokenizer, _, lines = trained("classify", tmp_path, Classifier, valid, data=train)
    true = torch.tensor(
        [[r["label"]] if task == "regression" else [n in r["label"] for n in "ai"] for r in valid]
    ).float()
    output = model(**tokenizer([row["text"] for row in valid], padding=True, return_tensors="pt"), labels=true)
    assert results["eval_loss"] == pytest.approx(output.loss.item(), rel=1e-5)
    if task == "regression":
        ranks = [((side < side.T).sum(0) + (side <= side.T).sum(0)) for side in (output.logits, true)]
        assert results["eval_pearson"] == pytest.approx(np.corrcoef(output.logits[:, 0], true[:, 0])[0, 1], abs=1e-5)
        assert results["eval_spearman"] == pytest.approx(np.corrcoef(*ranks)[0, 1], abs=1e-5)
    else:
        said = output.logits > 0
        assert results["eval_accuracy"] == pytest.approx((said == true).all(1).float().mean().item())
        assert results["eval_micro_f1"] == pytest.approx((2 * (said * true).sum() / (said.sum() + true.sum())).item())
        assert [line["prediction"] for line in lines] == [np.array(["a", "i"])[row].tolist() for row in said.numpy()]


@pytest.mark.parametrize(("names", "kept"), [(["YES", "no", "maybe"], True), (["x", "y", "z"], False)])
def test_a_trained_head_is_kept_only_if_it_has_the_datas_labels(names, kept, tmp_path):
    """D11. The model numbers its labels in reverse, and the evaluation data lacks one."""
    base = tasks.encoder(transformers.DistilBertForSequenceClassification, id2label=dict(enumerate(names)))
    options = {"model": tasks.save_model("classify", tmp_path / "own", base), "learning_rate": 0}
    valid = tasks.records("classify", 2)
    _, model, _, _, lines = trained("classify", tmp_path, Classifier, valid, **options)
    assert list(model.config.id2label.values()) == (names if kept else ["maybe", "no", "yes"])
    assert torch.equal(model.classifier.weight, base.classifier.weight) == kept
    assert [line["label"] for line in lines] == ["no", "maybe"]


def test_entities_are_counted_by_word_even_beyond_the_length_limit(tmp_path):
    """L13. The first entity has three pieces, and the second lies past the first window."""
    sentence = {"tokens": ["abc", *["x"] * 30, "Zed"], "tags": ["B-X", *["O"] * 30, "B-X"]}
    auto = transformers.AutoModelForTokenClassification
    results, _, _, _, (line,) = trained("tag", tmp_path, auto, [sentence], max_length=16)
    assert (results["per_class"]["X"]["support"], results["eval_count"], results["eval_examples"]) == (2, 32, 1)
    assert (line["tokens"], line["tags"], len(line["prediction"])) == (sentence["tokens"], sentence["tags"], 32)


def test_tag_reports_what_its_export_predicts_for_each_words_first_piece(tmp_path):
    auto = transformers.AutoModelForTokenClassification
    results, model, tokenizer, valid, lines = trained("tag", tmp_path, auto, max_length=200)
    losses = []
    for row, line in zip(valid, lines, strict=True):
        inputs = tokenizer(" ".join(row["tokens"]), return_tensors="pt")
        logits = model(**inputs).logits[0, [1, *(inputs["input_ids"][0] == 32).nonzero()[:, 0]]]
        losses += F.cross_entropy(
            logits, torch.tensor([model.config.label2id[t] for t in row["tags"]]), reduction="none"
        )
        assert line["prediction"] == [model.config.id2label[n] for n in logits.argmax(1).tolist()]
    assert results["eval_loss"] == pytest.approx(torch.stack(losses).mean().item(), rel=1e-6)


@pytest.mark.slow
def test_seq2seq_generates_to_the_configured_length_and_alike_on_two_processes(tmp_path):
    """L14. Targets of 40 tokens and of 6."""
    rows = [{"source": "L" * n, "target": "a" * 39} for n in (7, 9)] + [
        {"source": "s" * n, "target": "b c d"} for n in (1, 2, 3)
    ]
    options = {
        "data": rows,
        "allow_overlap": True,
        "steps": 60,
        "learning_rate": 0.02,
        "dropout": 0,
        "max_new_tokens": 36,
        "micro_batch_size": 5,
    }
    auto = transformers.AutoModelForSeq2SeqLM
    results, model, tokenizer, _, lines = trained("seq2seq", tmp_path, auto, rows[::-1], **options)
    alone = [model.generate(**tokenizer(row["source"], return_tensors="pt"))[0] for row in rows[::-1]]
    texts = tokenizer.batch_decode(alone, skip_special_tokens=True)
    assert [line["prediction"] for line in lines] == texts
    assert (len(texts[0]), len(texts[-1])) == (5, 36)
    assert results["eval_chrf"] == sacrebleu.corpus_chrf(texts, [[row["target"] for row in rows[::-1]]]).score

    values = {"model": tmp_path / "run/model", "eval_data": rows[::-1], "eval_only": True, "max_new_tokens": 36}
    launch(2, tasks.run, "seq2seq", values, output_dir=tmp_path / "two", micro_batch_size=2, precision="fp32")
    assert tasks.read_jsonl(tmp_path / "two/predictions.jsonl") == lines


@pytest.mark.slow
@pytest.mark.parametrize("conversational", [False, True])
def test_the_dpo_loss_and_rewards_equal_trls(conversational, tmp_path):
    import datasets
    import trl

    pairs = tasks.records("preference", 6, seed=1)
    if conversational:
        roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
        pairs = [{part: [{"role": role, "content": pair[part]}] for part, role in roles.items()} for pair in pairs]
    # TRL also scores what a template puts after the end of a turn, so this one puts nothing there.
    (tmp_path / "own.jinja").write_text(tasks.TURNS.replace("<end>\n", "<end>"))
    auto, options = transformers.AutoModelForCausalLM, {"beta": 0.3, "chat_template": tmp_path / "own.jinja"}
    options |= {"as_chat": False, "allow_overlap": True}  # TRL leaves plain texts out of the template
    results, model, tokenizer, _, _ = trained("preference", tmp_path, auto, pairs, data=pairs[1:], **options)
    config = trl.DPOConfig(
        tmp_path / "trl", beta=0.3, per_device_eval_batch_size=6, use_cpu=True, bf16=False, report_to=[]
    )
    data = datasets.Dataset.from_list(pairs)
    trainer = trl.DPOTrainer(
        model.requires_grad_(),
        tasks.decoder(),
        config,
        train_dataset=data,
        eval_dataset=data,
        processing_class=tokenizer,
    )
    theirs = trainer.evaluate() | trainer.state.log_history[-1]
    assert abs(theirs["eval_loss"] - math.log(2)) > 0.05
    names = {"loss": "loss", "reward_margin": "rewards/margins", "reward_accuracy": "rewards/accuracies"}
    for ours, name in names.items():
        assert results[f"eval_{ours}"] == pytest.approx(theirs[f"eval_{name}"], abs=1e-5)


def test_the_reference_scores_each_pair_once_however_long_and_often_the_run_goes(tmp_path, capsys):
    values = tasks.workplace("preference", tmp_path) | {"steps": 12, "eval_every": 2}
    tasks.run("preference", values, stop_after=5)
    tasks.run("preference", values)
    scored = [line for line in capsys.readouterr().out.splitlines() if "reference model" in line]
    assert [line.split()[1] for line in scored] == ["17", "7"]
    assert tasks.read_jsonl(tmp_path / "run/metrics.jsonl")[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)


def test_tags_that_are_ids_get_span_scores_only_with_their_names(tmp_path):
    values, names = tasks.workplace("tag", tmp_path), ["O", "B-X", "I-X"]
    for part in ("data", "eval_data"):
        values[part] = [row | {"tags": [*map(names.index, row["tags"])]} for row in tasks.read_jsonl(values[part])]
    bare = tasks.run("tag", values, output_dir=tmp_path / "bare")
    assert "eval_f1" not in bare
    named = tasks.run("tag", values, label_names=names)
    assert (named["eval_accuracy"], list(named["per_class"])) == (bare["eval_accuracy"], ["X"])


def test_a_multi_label_export_is_scored_as_one_on_single_labels_and_predictions_keep_their_ids(tmp_path):
    train = [row | {"label": [row["label"], "also"]} for row in tasks.records("classify", 9)]
    valid = [row | {"ID": f"00{n}"} for n, row in enumerate(tasks.records("classify", 3, seed=1))]
    results, _, _, _, lines = trained("classify", tmp_path, Classifier, valid, data=train)
    assert [line["id"] for line in lines] == ["000", "001", "002"]
    values = {"model": tmp_path / "run/model", "eval_data": valid, "eval_only": True, "precision": "fp32"}
    assert tasks.run("classify", values, output_dir=tmp_path / "again")["eval_loss"] == pytest.approx(
        results["eval_loss"]
    )
