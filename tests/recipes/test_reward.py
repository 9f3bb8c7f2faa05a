"""Reward models: their loss beside TRL's, their export in plain transformers, and their use in GRPO."""

import copy
import string

import datasets
import peft
import pytest
import torch
import transformers

import toolkit as tk
from tests.support import models, plain, tasks
from tests.support.processes import launch
from tests.support.text import EOS

# The pad token is also the end-of-turn token, and nothing follows it.
ENDS_WITH_PAD = tasks.TURNS.replace("<end>\n", "</s>")


def chat(prompt, reply, system=None):
    contents = {"system": system, "user": prompt, "assistant": reply}
    return [{"role": role, "content": content} for role, content in contents.items() if content is not None]


def plain_scores(folder, conversations):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        return [model(**tokenizer.apply_chat_template(own, return_tensors="pt")).logits.item() for own in conversations]


def save_bert(folder):
    """Its tokenizer has no EOS token and no template, and other ids than the decoders' tokenizer."""
    letters = string.ascii_lowercase + string.digits + string.punctuation
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
    transformers.BertTokenizer({token: number for number, token in enumerate(tokens)}).save_pretrained(folder)
    models.bert(vocab_size=len(tokens)).save_pretrained(folder)
    return folder


def test_the_loss_and_its_gradient_are_trls(tmp_path):
    import trl

    config = tasks.decoder(num_labels=1, pad_token_id=EOS).config
    model = models.build(transformers.LlamaForSequenceClassification, config)
    tokenizer = tasks.chat_tokenizer()
    records = tasks.records("reward", 5)
    pairs = [{side: chat(record["prompt"], record[side]) for side in ("chosen", "rejected")} for record in records]
    arguments = trl.RewardConfig(tmp_path / "trl", use_cpu=True, bf16=False, report_to=[])
    data = datasets.Dataset.from_list(pairs)
    peer = trl.RewardTrainer(copy.deepcopy(model), arguments, train_dataset=data, processing_class=tokenizer)
    expected = peer.compute_loss(peer.model, peer.data_collator(list(peer.train_dataset)))
    expected.backward()

    values = {"steps": 1, "batch_size": 5, "micro_batch_size": 2, "precision": "fp32", "output_dir": tmp_path / "run"}
    encoder = tk.RewardEncoder(tokenizer, tk.RewardSettings(eval_data=records, eval_only=True, max_length=512))
    run = tk.Run(model, tk.load_examples(encoder)[1][""], tk.BradleyTerry(tokenizer), tk.Settings(**values))
    for batch in run:
        scores = run.backward(batch)
        assert scores.loss == pytest.approx(expected.item(), rel=1e-6)
        torch.testing.assert_close(plain.gradients(model), plain.gradients(peer.model))
        run.update(scores)


@pytest.mark.parametrize("kind", ["ends with pad", "lora", "bert", pytest.param("qlora", marks=pytest.mark.slow)])
def test_the_export_gives_the_same_scores_in_plain_transformers(kind, tmp_path):
    values = tasks.workplace("reward", tmp_path) | {"steps": 2, "lora_rank": 2 if "lora" in kind else None}
    if kind == "qlora":  # Its blocks are of 64 weights.
        values["quantize"] = "nf4"
        tasks.decoder(hidden_size=64, intermediate_size=64, initializer_range=0.05).save_pretrained(values["model"])
    if kind == "bert":
        values["model"] = save_bert(tmp_path / "bert")
    if kind == "ends with pad":
        tasks.chat_tokenizer(ENDS_WITH_PAD).save_pretrained(values["model"])
    results = tasks.run("reward", values)
    records = tasks.read_jsonl(values["eval_data"])
    lines = tasks.read_jsonl(tmp_path / "run/predictions.jsonl")
    conversations = [chat(record["prompt"], record[side]) for side in ("chosen", "rejected") for record in records]
    expected = plain_scores(tmp_path / "run/model", conversations)
    found = [line[f"{side}_reward"] for side in ("chosen", "rejected") for line in lines]
    assert found == pytest.approx(expected, abs=1e-5)
    assert len({round(score, 4) for score in expected}) == 14
    right = [chosen > rejected for chosen, rejected in zip(expected[:7], expected[7:], strict=True)]
    assert results["eval_reward_accuracy"] == pytest.approx(sum(right) / 7)

    too_long = chat("a", "b " * 600)
    tasks.run("reward", values, predict=[{"messages": own} for own in [*conversations, too_long]])
    predicted = [line["prediction"] for line in tasks.read_jsonl(tmp_path / "run/predict/predictions.jsonl")]
    assert predicted == pytest.approx([*expected, None], abs=1e-5)
    tasks.run("reward", values, predict=records[:1])
    (line,) = tasks.read_jsonl(tmp_path / "run/predict/predictions.jsonl")
    assert line["prediction"] == pytest.approx(expected[::7], abs=1e-5)


def test_every_form_of_a_pair_becomes_the_conversation_that_the_template_writes(capsys):
    tokenizer = tasks.chat_tokenizer()

    def read(*records, predict=False):
        data = {"predict": list(records)} if predict else {"eval_data": list(records), "preview": True}
        examples = tk.load_examples(tk.RewardEncoder(tokenizer, tk.RewardSettings(max_length=64, **data)))[1][""]
        return [example["input" if predict else "chosen"]["input_ids"] for example in examples]

    expected = [tokenizer.apply_chat_template(chat("Sky?", "It is blue"))["input_ids"]]
    rendered = tokenizer.apply_chat_template(chat("Sky?", None), tokenize=False, add_generation_prompt=True)
    sides = {"chosen": "It is blue", "rejected": "It is red"}
    assert read(sides | {"prompt": rendered}) == expected
    assert read({side: chat("Sky?", text) for side, text in sides.items()}) == expected
    assert read({"prompt": chat("Sky?", "It is"), "chosen": " blue", "rejected": " red"}) == expected
    assert read({"question": "Sky?", "answer": "It is blue"}, predict=True) == expected
    unprompted = [tokenizer.apply_chat_template(chat("", "It is blue"))["input_ids"]]
    assert read(sides) == read({"text": "It is blue"}, predict=True) == unprompted

    long = {"prompt": "Sky?", "chosen": "a" * 50, "rejected": "b"}
    assert read(sides | {"prompt": "Sky?"}, long) == expected
    assert "pairs dropped because --max-length 64 is too short" in capsys.readouterr().err
    with pytest.raises(tk.ToolkitError, match="2: there is no reply to score"):
        read({"messages": chat("a", "b")}, {"messages": chat("a", None)}, predict=True)


def test_pairs_with_no_prompt_are_told_apart_by_their_chosen_text():
    pairs = [{"chosen": f"good {number % 20}", "rejected": f"bad {number}"} for number in range(40)]
    settings = tk.RewardSettings(data=pairs[1:], eval_data=pairs[:1], max_length=64)
    train, _ = tk.load_examples(tk.RewardEncoder(tasks.chat_tokenizer(), settings))
    assert [pair["texts"]["rejected"] for pair in train] == [f"bad {number}" for number in range(40) if number % 20]


@pytest.mark.parametrize("name", ["reward", "classify", "tag", "embed"])
def test_a_decoder_builds_no_cache_and_its_export_keeps_that_option(name, tmp_path, monkeypatch):
    values = tasks.workplace(name, tmp_path) | {"steps": 1, "model": tasks.save_model("reward", tmp_path / "decoder")}
    caches = []
    create = transformers.DynamicCache.__init__

    def counted(cache, *args, **kwargs):
        caches.append(cache)
        create(cache, *args, **kwargs)

    monkeypatch.setattr(transformers.DynamicCache, "__init__", counted)
    tasks.run(name, values)
    tasks.run(name, values, predict=values["eval_data"] if name == "reward" else [{"text": "a b"}])
    assert not caches
    transformers.AutoModel.from_pretrained(tmp_path / "run/model")(torch.tensor([[1, 2]]))
    assert len(caches) == 1


def test_a_language_models_adapter_is_refused_with_the_way_to_merge_it(tmp_path):
    values = tasks.workplace("reward", tmp_path)
    base = transformers.AutoModelForCausalLM.from_pretrained(values["model"])
    peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=2)).save_pretrained(tmp_path / "adapter")
    with pytest.raises(tk.ToolkitError, match="adding --merge-adapter"):
        tasks.run("reward", values, model=tmp_path / "adapter")


def grpo_workplace(folder):
    """Settings for GRPO with a function and a reward model, on prompts that have a system message.

    The model's path has a colon, as a function's name does.
    """
    for name in ("judge 10:30", "grpo"):
        (folder / name).mkdir()
    judge = tasks.workplace("reward", folder / "judge 10:30") | {"model": save_bert(folder / "bert"), "steps": 1}
    tasks.run("reward", judge)
    values = tasks.workplace("grpo", folder / "grpo") | {"steps": 3}
    for part in ("data", "eval_data"):
        tasks.write_jsonl(values[part], [row | {"system": "Be brief."} for row in tasks.read_jsonl(values[part])])
    return values | {"reward": [values["reward"][0], str(folder / "judge 10:30/run/model")]}


def test_grpo_scores_with_the_reward_models_own_tokenizer_and_template(tmp_path):
    values = grpo_workplace(tmp_path)
    judge = tmp_path / "judge 10:30/run/model"
    tasks.run("grpo", values, precision="bf16", steps=1)
    lines = tasks.read_jsonl(values["output_dir"] / "predictions.jsonl")
    expected = plain_scores(judge, [chat(line["prompt"], line["generated_reply"], "Be brief.") for line in lines])
    assert [line["reward_model"] for line in lines] == expected
    assert [line["reward"] for line in lines] == pytest.approx([n["reward_model"] + n["reward_letters"] for n in lines])

    changed = transformers.AutoModelForSequenceClassification.from_pretrained(judge)
    changed.classifier.weight.data *= -1
    changed.save_pretrained(judge)
    with pytest.raises(tk.ToolkitError, match="or a reward model"):
        tasks.run("grpo", values, precision="bf16", steps=1)

    fresh = values | {"output_dir": tmp_path / "refused", "preview": True, "reward": [str(judge)]}
    (judge / "chat_template.jinja").write_text("{{ raise_exception('No system role') }}")
    for changes, message in [
        ({}, "train.jsonl, line 1: the reward model raised .*No system role"),
        ({"data": [{"prompt": chat("Sky?", "It is")}]}, "1: the prompt is rendered or begins the reply"),
        ({"reward": values["model"]}, "is no reward model"),
        ({"reward": judge.parent}, "--reward .* is a run's folder"),
    ]:
        with pytest.raises(tk.ToolkitError, match=message):
            tasks.run("grpo", fresh | changes)


def run_all(cases, suffix, **changes):
    for name, values in cases:
        tasks.run(name, values, output_dir=f"{values['output_dir']}-{suffix}", **changes)


@pytest.mark.slow
def test_rewards_preferences_and_on_policy_runs_do_not_depend_on_the_layout(tmp_path):
    cases = [("grpo", grpo_workplace(tmp_path))]
    on_policy = {"on_policy": True, "generation_batch_size": 2, "eval_data": [{"prompt": text} for text in "abcde"]}
    for name, changes in {"reward": {}, "preference": {"loss": "orpo"}, "distill": on_policy}.items():
        (tmp_path / name).mkdir()
        cases.append((name, tasks.workplace(name, tmp_path / name) | changes | {"steps": 3, "eval_every": 1}))
    run_all(cases, "one", micro_batch_size=5)
    launch(2, run_all, cases, "two", micro_batch_size=1, stop_after=1)
    launch(2, run_all, cases, "two", shard=True)
    for name, _ in cases:
        plain.assert_same_run(tmp_path / name / "run-one", tmp_path / name / "run-two", tolerance=1e-5)
