"""GRPO: its samples, its rewards, and its loss beside TRL's."""

import contextlib
import copy
import math
import re
import subprocess
import sys
import time

import datasets
import pytest
import torch

import toolkit as tk
from tests.support import plain, tasks
from tests.support.processes import outcomes

PROMPTS = [{"input_ids": [256, 104, 105, *range(97, 97 + n)], "prompt": f"p{n}"} for n in range(4)]
STOPS = list(range(100, 115))  # so that completions differ in length


def low(prompt, completion):
    return 0.0 if prompt == "p1" else sum(character < "a" for character in completion)


def rollouts_of(model, rewards=(low,), prompts=PROMPTS, **changes):
    settings = tk.GRPOSettings(**{"max_new_tokens": 4, "updates_per_rollout": 2} | changes)
    objective = tk.GRPO(tasks.chat_tokenizer(), [257], settings, rewards=rewards)
    rollouts = tk.Rollouts(tk.create_accelerator("fp32"), model, objective)
    rollouts.sample(prompts, 0)
    return rollouts.examples


def test_tokens_are_drawn_with_the_models_probabilities_at_the_temperature():
    model = tasks.decoder(initializer_range=0.5).eval()
    prompt, count = PROMPTS[0]["input_ids"], 4000
    expected = (tasks.logits("grpo", model, prompt)[0, -1] / 0.7).softmax(0)
    values = {"max_new_tokens": 1, "temperature": 0.7, "group_size": count, "generation_batch_size": count}
    drawn = rollouts_of(model, prompts=PROMPTS[:1], **values)
    tokens = torch.tensor([example["completion_ids"][0] for example in drawn])
    torch.testing.assert_close(torch.tensor([example["sampled"][0] for example in drawn]), expected[tokens].log())
    common = expected * count > 10
    found = tokens.bincount(minlength=len(expected))
    chi_square = ((found - expected * count) ** 2 / (expected * count))[common].sum()
    assert chi_square < common.sum() + 4 * math.sqrt(2 * common.sum())


def test_a_sample_depends_on_its_seed_and_not_on_its_batch():
    model = tasks.decoder().eval()
    values = {"max_new_tokens": 40, "group_size": 2, "updates_per_rollout": 1}
    together = rollouts_of(model, **values)
    assert together == rollouts_of(model, generation_batch_size=1, **values)
    assert len({tuple(example["completion_ids"]) for example in together}) == 8


def test_a_sample_ends_at_the_first_eos_that_the_model_lists():
    model = tasks.writer()
    endless = [example["completion_ids"] for example in rollouts_of(model, max_new_tokens=12)]
    model.generation_config.eos_token_id = STOPS
    ends = [next((place + 1 for place, token in enumerate(ids) if token in STOPS), 12) for ids in endless]
    found = rollouts_of(model, [lambda completion: len(completion)], max_new_tokens=12)
    assert [example["completion_ids"] for example in found] == [ids[:n] for ids, n in zip(endless, ends, strict=True)]
    assert min(example["rewards"]["<lambda>"] for example in found) < min(ends) < 12


def test_a_rewards_arguments_are_passed_by_name():
    def swapped(completion, prompt):
        return int(prompt[1])

    def by_place(size, completion, /, scale=2, *, completion_column):
        return scale * size + completion_column

    prompts = [PROMPTS[3] | {"columns": {"size": 10, "completion": 1, "other": 0}}]
    assert rollouts_of(tasks.writer(), [swapped, by_place], prompts)[0]["rewards"] == {"swapped": 3, "by_place": 21}


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ("prompt, response", "takes 'response', which matches nothing"),
        ("completions, **columns", "takes 'completions'"),
        ("completion, leter=None", "takes 'leter'"),
        ("prompt, letter", "has no parameter 'completion'"),
    ],
)
def test_a_parameter_that_matches_nothing_is_refused_before_training(parameters, message, tmp_path):
    (tmp_path / "bad.py").write_text(f"def judge({parameters}):\n    return 1")
    with pytest.raises(tk.ToolkitError, match=f"line 1: the reward judge {message}"):
        tasks.run("grpo", tasks.workplace("grpo", tmp_path), reward=f"{tmp_path}/bad.py:judge", prepare_only=True)


@pytest.mark.parametrize(("beta", "fast_paths"), [(0, True), (0.3, True), (0.3, False)])
def test_on_the_same_rollouts_the_loss_and_gradient_are_trls(beta, fast_paths, tmp_path):
    """At the first update, and at two more, in which tokens are clipped."""
    import trl

    model, reference = tasks.writer(), tasks.writer(initializer_range=0.25)
    tokenizer = tasks.chat_tokenizer()
    values = {"group_size": 3, "temperature": 0.8, "beta": beta, "clip": 0.1, "max_new_tokens": 7, "steps": 3}
    values |= {"updates_per_rollout": 3, "batch_size": 4, "micro_batch_size": 5, "learning_rate": 0.01, "warmup": 0}
    settings = tk.GRPOSettings(**values, precision="fp32", fast_paths=fast_paths, output_dir=tmp_path / "run")
    objective = tk.GRPO(tokenizer, STOPS, settings, reference, rewards=[low])
    run = tk.Run(model, PROMPTS, objective, settings, reuse=3)
    rollouts = tk.Rollouts(run.accelerator, model, objective)

    config = trl.GRPOConfig(tmp_path, use_cpu=True, bf16=False, temperature=0.8, epsilon=0.1, report_to=[])
    config.gradient_checkpointing = False
    prompts = datasets.Dataset.from_dict({"prompt": ["a"]})
    peer = trl.GRPOTrainer(copy.deepcopy(model), low, config, prompts, processing_class=tokenizer)
    peer.beta, peer.current_gradient_accumulation_steps = beta, 1

    def log_probabilities(scorer, inputs):
        ids, mask = (torch.cat([inputs[f"prompt_{part}"], inputs[f"completion_{part}"]], 1) for part in ("ids", "mask"))
        with torch.no_grad():
            logits = scorer(ids, mask, (mask.cumsum(1) - 1).clamp(min=0)).logits[:, :-1] / 0.8
        return logits.log_softmax(2).gather(2, ids[:, 1:, None])[:, -inputs["completion_ids"].shape[1] :, 0]

    for batch in run:
        peer.model.load_state_dict(model.state_dict())
        if not batch.is_repeat:
            rollouts.sample(run.examples(), batch.seed)
            inputs = {}
            for part, side in (("prompt", "left"), ("completion", "right")):
                rows = [torch.tensor(example[f"{part}_ids"]) for example in rollouts.examples]
                inputs[f"{part}_ids"] = trl.trainer.utils.pad(rows, 0, side)
                inputs[f"{part}_mask"] = trl.trainer.utils.pad([torch.ones_like(row) for row in rows], 0, side)
            rewards = torch.tensor([example["rewards"]["low"] for example in rollouts.examples]).view(4, 3)
            advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4)
            inputs |= {"advantages": advantages.flatten(), "num_items_in_batch": inputs["completion_mask"].sum()}
            inputs["old_per_token_logps"] = log_probabilities(model, inputs)
            inputs["ref_per_token_logps"] = log_probabilities(reference, inputs)
        peer.model.train().zero_grad()
        expected = peer._compute_loss(peer.model, inputs)
        expected.backward()
        scores = run.backward(run.cut(rollouts.examples))
        assert scores.loss == pytest.approx(expected.item(), abs=1e-6)
        for found, wanted in zip(model.parameters(), peer.model.parameters(), strict=True):
            torch.testing.assert_close(found.grad, wanted.grad)
        run.update(scores)
    assert scores.terms["clipped"] == pytest.approx(peer._metrics["train"]["clip_ratio/region_mean"][-1])
    assert scores.terms["clipped"] > 0
    assert scores.terms["reward"] == pytest.approx(rewards.mean().item())
    assert not inputs["completion_mask"].all()


def test_the_reward_rises_and_each_part_is_logged(tmp_path):
    values = tasks.workplace("grpo", tmp_path) | {"steps": 25, "learning_rate": 0.02, "generation_batch_size": 64}
    results = tasks.run("grpo", values, micro_batch_size=None)
    total, letters, low = (plain.logged(tmp_path / "run", f"reward{part}") for part in ("", "_letters", "_low"))
    assert total == pytest.approx({step: letters[step] + low[step] for step in total})
    assert total[25] > 1.5 * total[1]
    lines = tasks.read_jsonl(tmp_path / "run/predictions.jsonl")
    rows = tasks.read_jsonl(values["eval_data"])
    counts = [line["generated_reply"].count(row["letter"]) for line, row in zip(lines, rows, strict=True)]
    assert [line["reward_letters"] for line in lines] == counts
    assert results["eval_reward"] == pytest.approx(sum(line["reward"] for line in lines) / 7)


def test_a_switched_off_adapter_is_the_same_reference_as_the_base(tmp_path):
    values = tasks.workplace("grpo", tmp_path) | {"lora_rank": 2, "beta": 0.5, "freeze": ["layers.0"]}
    tasks.run("grpo", values)
    tasks.run("grpo", values, reference_model=values["model"], output_dir=tmp_path / "other")
    found = plain.logged(tmp_path / "run", "kl")
    assert found == pytest.approx(plain.logged(tmp_path / "other", "kl"), abs=1e-6)
    assert found[1] == pytest.approx(0, abs=1e-7)
    assert found[6] > 1e-4


def test_exact_match_is_the_default_reward(tmp_path):
    values = tasks.workplace("grpo", tmp_path) | {"reward": [], "eval_only": True, "data": []}
    with pytest.raises(tk.ToolkitError, match="--answer-column"):
        tasks.run("grpo", values)
    rows = tasks.records("grpo", 4)
    tasks.run("grpo", values, eval_data=[row | {"answer": "?"} for row in rows])
    replies = [line["generated_reply"] for line in tasks.read_jsonl(tmp_path / "run/predictions.jsonl")]
    answered = [row | {"answer": answer} for row, answer in zip(rows, [*replies[:3], "?"], strict=True)]
    assert tasks.run("grpo", values, eval_data=answered)["eval_reward_exact_match"] == 0.75


def swallowing():
    with contextlib.suppress(BaseException):
        time.sleep(600)
    return 1


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: 1 / 0, "raised ZeroDivisionError"),
        (lambda: sys.exit(0), "raised SystemExit"),
        (lambda: math.nan, "returned nan"),
        (lambda: None, "returned None"),
        (lambda: "1", "returned '1'"),
        (lambda: time.sleep(600), "did not return within --reward-timeout"),
        (lambda: re.match("(a+)+$", "a" * 99 + "b"), "did not return"),
        (swallowing, "did not return"),
    ],
)
def test_a_reward_that_fails_is_named_with_its_prompt(action, message):
    timeout = 0.1 if "did not" in message else 60
    with pytest.raises(tk.ToolkitError, match=f"{message}.*The prompt was 'p2'"):
        rollouts_of(tasks.writer(), [lambda completion: action()], PROMPTS[2:3], reward_timeout=timeout)


def test_code_that_survives_its_interruption_ends_the_process():
    program = """
import contextlib, time
from toolkit.tasks import grpo
grpo.GRACE_SECONDS = 0.1
with grpo.time_limit(0.1, "line 9 is late"):
    while True:
        with contextlib.suppress(BaseException):
            time.sleep(600)
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert (ended.returncode, ended.stderr) == (1, "Error: line 9 is late\n")


@pytest.mark.slow
@pytest.mark.parametrize(("part", "value"), [("data", "sys.exit(0)"), ("eval_data", "time.sleep(600)")])
def test_a_reward_that_fails_on_one_process_is_named_on_all(part, value, tmp_path):
    values = tasks.workplace("grpo", tmp_path) | {"reward": f"{tmp_path}/bad.py:judge", "eval_only": part != "data"}
    tasks.write_jsonl(values[part], [row | {"n": n} for n, row in enumerate(tasks.read_jsonl(values[part]), 1)])
    code = f"import sys, time\ndef judge(completion, n=0):\n    return {value} if n == 5 else len(completion)"
    (tmp_path / "bad.py").write_text(code)
    failures = outcomes(2, tasks.run, "grpo", values | {"reward_timeout": 2})
    assert all("jsonl, line 5: the reward judge" in failure.message for failure in failures)


def test_prompts_cannot_be_trained_on_in_place_of_rollouts(tmp_path):
    settings = tk.GRPOSettings(max_new_tokens=4, steps=1, output_dir=tmp_path)
    run = tk.Run(tasks.decoder(), PROMPTS, tk.GRPO(tasks.chat_tokenizer(), STOPS, settings, rewards=[low]), settings)
    with pytest.raises(tk.ToolkitError, match=r"run\.cut"):
        run.fit()


@pytest.mark.parametrize("beta", [0, 0.5])
def test_until_rewards_differ_the_gradient_is_exactly_zero(beta, tmp_path):
    """Rewards differ in the third step alone. After that, only the KL term has a gradient."""
    model = tasks.writer()
    settings = tk.GRPOSettings(beta=beta, max_new_tokens=4, steps=4, batch_size=2, output_dir=tmp_path)
    rewards = [lambda completion: low("", completion) if len(moved) == 2 else 1]
    objective = tk.GRPO(tasks.chat_tokenizer(), STOPS, settings, tasks.writer(initializer_range=0.25), rewards)
    moved = []
    run = tk.Run(model, PROMPTS, objective, settings)
    rollouts = tk.Rollouts(run.accelerator, model, objective)
    for batch in run:
        rollouts.sample(run.examples(), batch.seed)
        scores = run.backward(run.cut(rollouts.examples))
        moved.append(any(weight.grad.any() for weight in model.parameters()))
        run.update(scores)
    assert moved == [False, False, True, bool(beta)]


def test_a_column_of_text_is_refused_unless_a_reward_takes_it(tmp_path):
    (tmp_path / "r.py").write_text("def takes(completion, passage): return 1\ndef other(completion): return 1")
    rows = [{"question": "Where?", "passage": "It is in the attic."}]

    def load(name):
        settings = tk.GRPOSettings(eval_data=rows, eval_only=True, max_length=512, reward=f"{tmp_path}/r.py:{name}")
        return tk.load_examples(tk.PromptEncoder(tasks.chat_tokenizer(), settings))[1][""]

    assert load("takes")[0]["columns"]["passage"] == rows[0]["passage"]
    with pytest.raises(tk.ToolkitError, match=r"--ignore-columns passage$"):
        load("other")
