"""A score is that of the model and the data that the command names."""

import json
import shutil

import peft
import pytest
import seqeval.metrics
import torch

import toolkit as tk
from tests.support import tasks
from tests.support.tasks import INPUTS


@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers)")
def test_an_adapter_on_tied_embeddings_is_scored_and_trained_on_as_peft_runs_it(tmp_path, target):
    values = tasks.workplace("finetune", tmp_path) | {"samples": 0}
    tasks.save_model("finetune", tmp_path / "base", tasks.decoder(tie_word_embeddings=True))
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=[target], init_lora_weights=False)
    adapted = peft.get_peft_model(tasks.load("finetune", tmp_path / "base"), config).eval()
    adapted.save_pretrained(tmp_path / "adapter")

    _, examples = tasks.encode(tk.ReplyEncoder, tasks.chat_tokenizer(), values["eval_data"])
    total = 0.0
    count = 0
    for example in examples:
        logits = adapted(torch.tensor([example["input_ids"]])).logits[0, :-1]
        labels = torch.tensor(example["labels"][1:])
        total += torch.nn.functional.cross_entropy(logits, labels, reduction="sum").item()
        count += (labels != -100).sum().item()
    scores = tasks.run("finetune", values, model=tmp_path / "adapter", eval_only=True, output_dir=tmp_path / "scored")
    assert scores["eval_loss"] == pytest.approx(total / count, abs=1e-5)

    tasks.run("finetune", values, model=tmp_path / "adapter", steps=1, learning_rate=0)
    exported = tasks.load("finetune", tmp_path / "run/model")
    torch.testing.assert_close(tasks.logits("finetune", exported), tasks.logits("finetune", adapted))


def test_a_run_is_not_taken_for_that_of_weights_that_have_replaced_its_own(tmp_path):
    values = tasks.workplace("finetune", tmp_path) | {"steps": 1, "samples": 0}
    first = tasks.run("finetune", values)
    shutil.copytree(tmp_path / "base", tmp_path / "copy")
    shutil.rmtree(tmp_path / "base")
    (tmp_path / "copy").rename(tmp_path / "base")
    assert tasks.run("finetune", values) == first
    shutil.copy(tmp_path / "run/model/model.safetensors", tmp_path / "base")
    with pytest.raises(tk.ToolkitError, match="the weights in --model have changed"):
        tasks.run("finetune", values)
    assert tasks.run("finetune", values, overwrite=True)["eval_loss"] < first["eval_loss"]


def tagged(tmp_path, **changes):
    results = tasks.run("tag", tasks.workplace("tag", tmp_path) | {"steps": 12, "learning_rate": 1e-2} | changes)
    lines = tasks.read_jsonl(tmp_path / "run/predictions.jsonl")
    return results, [line["tags"] for line in lines], [line["prediction"] for line in lines]


def test_tags_with_their_place_at_the_end_are_scored_as_seqeval_does(tmp_path):
    results, true, predicted = tagged(
        tmp_path, data=INPUTS / "suffix-tags.conll", eval_data=INPUTS / "suffix-tags.conll", allow_overlap=True
    )
    assert results["per_class"].keys() == {"PER", "LOC"}
    assert 0 < results["eval_f1"] == pytest.approx(seqeval.metrics.f1_score(true, predicted, suffix=True))


def test_a_tag_that_training_lacks_counts_as_missed(tmp_path, capsys):
    rows = tasks.records("tag", 7, seed=1)
    rows[3]["tags"][0] = "B-NEW"
    results, true, predicted = tagged(tmp_path, eval_data=tasks.write_jsonl(tmp_path / "new.jsonl", rows))
    assert true == [row["tags"] for row in rows]
    assert results["per_class"]["NEW"] == {"precision": 0, "recall": 0, "f1": 0, "support": 1}
    assert results["eval_recall"] == pytest.approx(seqeval.metrics.recall_score(true, predicted))
    assert "'B-NEW', which the model lacks, so that it counts as missed: 1 (first: line 4)" in capsys.readouterr().err


def test_lora_learns_to_stop_at_a_token_that_its_base_never_did(tmp_path):
    rows = [
        {"messages": [{"role": "user", "content": str(n)}, {"role": "assistant", "content": "a"}]} for n in range(9)
    ]
    file = tasks.write_jsonl(tmp_path / "stop.jsonl", rows)
    values = tasks.workplace("finetune", tmp_path) | {
        "data": file,
        "eval_data": file,
        "allow_overlap": True,
        "samples": 0,
        "lora_rank": 2,
    }
    base = tasks.decoder(tie_word_embeddings=False)
    base.lm_head.weight.data[261] = 0
    tasks.save_model("finetune", tmp_path / "base", base)
    tasks.run("finetune", values, steps=40, learning_rate=3e-2)
    ids = tasks.chat_tokenizer().apply_chat_template(rows[0]["messages"])["input_ids"][:-2]
    assert tasks.logits("finetune", tasks.load("finetune", tmp_path / "run/model"), ids)[0, -1].softmax(0)[261] > 0.9


def test_lora_on_a_model_that_stops_already_leaves_its_embeddings_alone(tmp_path):
    values = tasks.workplace("finetune", tmp_path) | {"steps": 1, "samples": 0, "lora_rank": 2}
    tasks.save_model("finetune", tmp_path / "base", tasks.decoder(eos_token_id=[257, 261]))
    tasks.run("finetune", values)
    assert not json.loads((tmp_path / "run/model/adapter_config.json").read_text())["trainable_token_indices"]


@pytest.mark.parametrize(("flag", "left"), [(False, "a<new>"), (True, "a")])
def test_special_tokens_stay_so_and_added_ones_can_be_made_so(tmp_path, flag, left):
    (tmp_path / "own.jinja").write_text(tasks.TURNS.replace("<end>", "<stop>"))
    values = tasks.workplace("finetune", tmp_path) | {"steps": 1, "samples": 0, "chat_template": tmp_path / "own.jinja"}
    tasks.run("finetune", values, add_tokens=["<turn>", "<stop>", "<new>"], special_tokens=flag)
    tokenizer = tk.load_tokenizer(tk.RecipeSettings(model=tmp_path / "run/model"))
    assert tokenizer.decode(tokenizer.encode("<turn>a<new><stop>"), skip_special_tokens=True) == left
