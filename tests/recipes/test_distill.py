"""Distillation against a plain computation."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import toolkit as tk
from tests.support import models, plain, tasks
from toolkit.run import sizing
from toolkit.tasks import distillation

ROWS = [row | {"labels": [-100, *row["input_ids"][1:]]} for row in models.rows(7)]
ROWS = [row | {"labels": [-100] * (n % 3) + row["labels"][n % 3 :]} for n, row in enumerate(ROWS)]


def distilling(folder, student, teacher, **changes):
    values = {"steps": 1, "batch_size": 7, "micro_batch_size": 3, "precision": "fp32", "output_dir": folder}
    settings = tk.DistillSettings(**values | changes)
    return tk.Run(student, ROWS, tk.Distillation(tasks.chat_tokenizer(), [1], settings, teacher), settings)


@pytest.mark.parametrize("fast_paths", [True, False])
@pytest.mark.parametrize("divergence", ["forward", "reverse"])
def test_the_loss_and_its_gradient_equal_a_plain_computation(divergence, fast_paths, tmp_path, monkeypatch):
    monkeypatch.setitem(distillation.LOGITS_PER_BLOCK, "cpu", 5 * models.VOCABULARY)
    alone, teacher = models.llama(), models.gpt2(seed=1, initializer_range=0.5).eval()
    total = count = 0
    for row in ROWS:
        ids, labels = torch.tensor([row["input_ids"]]), torch.tensor(row["labels"][1:])
        own, taught = (model(ids).logits[0, :-1][labels != -100] for model in (alone, teacher))
        logs = [(own / 2).log_softmax(1), (taught.detach() / 2).log_softmax(1)]
        kl = F.kl_div(*logs[:: 1 if divergence == "forward" else -1], log_target=True, reduction="sum")
        total += 0.7 * 4 * kl + 0.3 * F.cross_entropy(own, labels[labels != -100], reduction="sum")
        count += len(own)
    (total / count).backward()

    student = models.llama()
    options = {"divergence": divergence, "temperature": 2, "label_weight": 0.3, "fast_paths": fast_paths}
    run = distilling(tmp_path, student, teacher, **options)
    for batch in run:
        scores = run.backward(batch)
        assert scores.loss == pytest.approx((total / count).item(), rel=1e-6)
        assert scores.loss == pytest.approx(2.8 * scores.terms["divergence"] + 0.3 * scores.terms["label_loss"])
        for found, expected in zip(student.parameters(), alone.parameters(), strict=True):
            torch.testing.assert_close(found.grad, expected.grad)
        run.update(scores)
    assert all(weight.grad is None for weight in teacher.parameters())


class WidestLogits(TorchDispatchMode):
    rows = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if torch.is_tensor(result) and result.ndim > 1 and result.shape[-1] == 300 and result.shape[0] != 16:
            self.rows = max(self.rows, result.numel() // 300)  # 16 rows are a head's weights
        return result


def test_no_tensor_has_more_than_a_block_of_either_models_logits(tmp_path, monkeypatch):
    monkeypatch.setitem(distillation.LOGITS_PER_BLOCK, "cpu", 5 * 300)
    run = distilling(tmp_path, models.llama(vocab_size=300), models.llama(seed=1, vocab_size=300))
    for batch in run:
        with WidestLogits() as seen:
            scores = run.backward(batch)
        run.update(scores)
    assert seen.rows == 5


def test_a_teacher_that_is_missing_has_another_vocabulary_or_has_changed_is_refused(tmp_path):
    values = tasks.workplace("distill", tmp_path)
    with pytest.raises(tk.ToolkitError, match="Give --teacher"):
        tasks.run("distill", values, teacher=None)
    tasks.run("distill", values, stop_after=1)
    tasks.decoder().save_pretrained(values["teacher"])
    with pytest.raises(tk.ToolkitError, match="teacher"):
        tasks.run("distill", values)
    other = tasks.chat_tokenizer()
    other.add_tokens(["ka"])
    other.save_pretrained(values["teacher"])
    with pytest.raises(tk.ToolkitError, match="--teacher has another vocabulary"):
        tasks.run("distill", values)


def test_a_teacher_in_bf16_is_not_taken_for_a_dependence_on_the_layout(tmp_path, capsys):
    values = tasks.workplace("distill", tmp_path) | {"precision": "bf16", "steps": 1}
    tasks.decoder(hidden_size=256, initializer_range=0.1).bfloat16().save_pretrained(values["teacher"])
    tasks.run("distill", values)
    assert "depends on" not in capsys.readouterr().err


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_the_export_stops_where_the_teacher_does(lora_rank, tmp_path):
    """The student has no template. The teacher lists two EOS ids, and its template ends a turn with a third."""
    values = tasks.workplace("distill", tmp_path) | {"steps": 1, "lora_rank": lora_rank}
    (values["model"] / "chat_template.jinja").unlink()
    transformers.GenerationConfig(eos_token_id=[257, 260]).save_pretrained(values["teacher"])
    tasks.run("distill", values)
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "run/model").eos_token_id == [257, 260, 261]


def test_on_policy_the_loss_is_the_reverse_kl_on_the_students_samples(tmp_path):
    """The student has rows that the teacher cannot read, and would often sample them."""
    student, alone = (tasks.decoder(vocab_size=400) for _ in range(2))
    teacher = tasks.decoder(initializer_range=0.4).eval()
    values = {"divergence": "reverse", "label_weight": 0, "max_new_tokens": 9, "precision": "fp32"}
    settings = tk.DistillSettings(**values, steps=1, batch_size=7, micro_batch_size=3, output_dir=tmp_path)
    stops = list(range(100, 130))
    objective = tk.OnPolicyDistillation(tasks.chat_tokenizer(), stops, settings, teacher)
    run = tk.Run(student, models.rows(7), objective, settings)
    for batch in run:
        with pytest.raises(tk.ToolkitError, match=r"run\.cut"):
            run.step(batch)
        rows = objective.rollouts(run.accelerator, student, run.examples(), batch.seed)
        divergences = []
        for prompt, row in zip(run.examples(), rows, strict=True):
            start = len(prompt["input_ids"])
            assert row["input_ids"][:start] == prompt["input_ids"]
            ids = torch.tensor([row["input_ids"]])
            own, taught = (model(ids).logits[0, start - 1 : -1, :262].log_softmax(1) for model in (alone, teacher))
            divergences.append(F.kl_div(taught.detach(), own, log_target=True, reduction="none").sum(1))
        assert min(map(len, divergences)) < max(map(len, divergences)) == 9
        expected = torch.cat(divergences).mean()
        expected.backward()
        scores = run.backward(run.cut(rows))
        assert scores.loss == pytest.approx(expected.item(), rel=1e-6)
        torch.testing.assert_close(plain.gradients(student), plain.gradients(alone))
        run.update(scores)


@pytest.mark.parametrize(("deterministic", "expected"), [(False, [4] + [1] * 4), (True, [4, 4])])
def test_memory_limits_the_sampling_only_of_what_trains_and_never_if_deterministic(
    deterministic, expected, monkeypatch
):
    """There is room for a model's weights and four replies, but not for an optimizer."""
    student, teacher = (tasks.decoder(hidden_size=128) for _ in range(2))
    monkeypatch.setattr(sizing, "usable_memory", lambda *_: 3.4 * 4 * teacher.num_parameters())
    sizes, generate = [], transformers.LlamaForCausalLM.generate

    def watched(model, **inputs):
        sizes.append(len(inputs["input_ids"]))
        return generate(model, **inputs)

    monkeypatch.setattr(transformers.LlamaForCausalLM, "generate", watched)
    settings = tk.DistillSettings(max_new_tokens=1, deterministic=deterministic)
    objective = tk.OnPolicyDistillation(tasks.chat_tokenizer(), [257], settings, teacher)
    prompts = [{"input_ids": [token]} for token in range(4)]
    accelerator = tk.create_accelerator("fp32")
    objective.write_replies(accelerator, {"": prompts})
    objective.rollouts(accelerator, student, prompts, 0)
    assert sizes == expected


def test_on_policy_a_prompt_is_read_alike_with_and_without_its_reply():
    ask, answer = {"role": "user", "content": "Where?"}, {"role": "assistant", "content": "attic"}
    prompt = "<s><turn>user\nWhere?<end>\n<turn>assistant\n"
    second = f"{prompt}attic<end>\n{prompt.removeprefix('<s>')}"
    tokenizer = tasks.chat_tokenizer()
    for record, expected in [
        ({"question": "Where?"}, (prompt, "")),
        ({"question": "Where?", "answer": "attic"}, (prompt, "attic<end>")),
        ({"instruction": "Where?", "input": "", "output": ""}, (prompt, "")),
        ({"messages": [ask, answer, ask]}, (second, "")),
        ({"messages": [ask, answer, ask, answer]}, (second, "attic<end>")),
        ({"prompt": [ask, answer]}, (f"{prompt}attic", "")),
    ]:
        settings = tk.DistillSettings(eval_data=[record], eval_only=True, max_length=512)
        (example,) = tk.load_examples(tk.OnPolicyEncoder(tokenizer, settings))[1][""]
        assert tuple(tokenizer.decode(example.get(part, [])) for part in ("input_ids", "reply_ids")) == expected


def test_on_policy_every_evaluation_scores_the_same_replies_and_a_resume_is_exact(tmp_path):
    values = tasks.workplace("distill", tmp_path) | {"on_policy": True, "eval_every": 2, "learning_rate": 0.02}
    rows = tasks.read_jsonl(values["eval_data"])
    tasks.write_jsonl(values["eval_data"], [{"messages": row["messages"][:-1]} for row in rows[:4]] + rows[4:])
    before = tasks.run("distill", values, eval_only=True, seed=1, output_dir=tmp_path / "before")
    after = tasks.run("distill", values, output_dir=tmp_path / "unbroken")
    assert after["eval_divergence"] == after["eval_loss"] < before["eval_divergence"]
    first, last = (tasks.read_jsonl(tmp_path / name / "predictions.jsonl") for name in ("before", "unbroken"))
    assert [line["true_reply"] for line in first] == [line["true_reply"] for line in last]
    assert [line["true_reply"] for line in last[4:]] == [row["messages"][-1]["content"] for row in rows[4:]]
    assert set(plain.logged(tmp_path / "unbroken", "eval_count").values()) == {before["eval_count"]}

    tasks.run("distill", values, stop_after=3)
    with pytest.raises(tk.ToolkitError, match="max-new-tokens was 8 and is now 9"):
        tasks.run("distill", values, max_new_tokens=9)
    with pytest.raises(tk.ToolkitError, match="--label-weight 0"):
        tasks.run("distill", values, label_weight=0.5)
    assert tasks.run("distill", values) == after
    plain.assert_same_run(tmp_path / "run", tmp_path / "unbroken")
