import math
from pkgutil import resolve_name

import pytest
import torch
import transformers
from transformers.trainer_pt_utils import BatchRebalanceSampler

import toolkit as tk
from benchmarks.speed import ablation, peers, throughput, time_to_loss
from benchmarks.speed.trial import Trial
from tests.support import models, runs, tasks
from toolkit.models.flops import Flops


def test_the_peers_get_the_batches_that_the_toolkit_trains_on(tmp_path):
    rows = models.rows(40)
    run = tk.Run(models.llama(), rows, runs.NumberedLM(), runs.settings(tmp_path, steps=3, batch_size=4))
    expected = []
    for window in run:
        expected.append({number for batch in window for number in batch["ids"]})
        run.step(window)

    in_order = [row["id"] for row in peers.arranged(rows, 4, [1, 2], set())]
    assert [set(in_order[start : start + 4]) for start in (0, 4, 8)] == expected
    shuffled = peers.arranged(rows, 4, [1, 2], {"rebalance"})
    passes = list(BatchRebalanceSampler([len(row["input_ids"]) for row in shuffled], 4, 1, 2))
    assert [{shuffled[place]["id"] for place in passes[n] + passes[n + 1]} for n in (0, 2, 4)] == expected


def test_grouped_batches_are_long_and_short_and_none_comes_twice():
    rows = [{"input_ids": [0] * length} for length in range(1, 801)]
    lengths = [len(row["input_ids"]) for row in peers.arranged(rows, 4, [1] * 6, {"grouped"})]
    assert len(set(lengths)) == 24
    assert min(lengths) < 200 < 600 < max(lengths)


def test_the_table_compares_the_median_turns_and_leaves_out_the_warm_up(capsys):
    def result(seconds, mebibytes):
        steps = [{"seconds": each, "tokens": 100, "targets": 50} for each in seconds]
        return {"steps": steps, "peak_bytes": mebibytes * 2**20}

    trials = [Trial("sft", name, "fp32", warm=1, timed=1, turns=3) for name in ("toolkit", "trainer")]
    throughput.report(trials, [result([32, 1, 2, 4], 10), result([5, 3, 4, 5], 40)], Flops(2, 4), peak=1000)
    assert capsys.readouterr().out.splitlines()[:2] == [
        "| `toolkit` | 50 | 1.00 (1.00 to 1.00) | 10 | 20% |",
        "| `trainer` | 25 | 2.00 (1.25 to 3.00) | 40 | 10% |",
    ]


@pytest.mark.parametrize("path", ablation.WITHOUT)
def test_an_ablation_replaces_something_that_the_toolkit_has(path):
    name, stand_in = ablation.WITHOUT[path]
    assert resolve_name(name) != stand_in


def test_leaving_a_path_out_does_not_turn_on_the_peers_flag_of_that_name():
    assert "malloc" in Trial("sft", "trainer+malloc+micro4", "fp32", 1, 1).flags
    assert "malloc" not in Trial("sft", "toolkit+without=malloc", "fp32", 1, 1).flags


def test_the_run_that_stands_for_trainer_makes_trainers_updates(tmp_path):
    rows = [{"input_ids": row["input_ids"], "labels": row["input_ids"]} for row in models.rows(80, lengths=[6] * 80)]
    given = {"seed": 0, "steps": 10, "precision": "fp32", "output_dir": str(tmp_path / "run")}
    ours = time_to_loss.train("trainer", {"train": rows, "valid": rows[:2]}, 4e-3, **given).model

    transformers.set_seed(0)
    theirs = transformers.AutoModelForCausalLM.from_config(ours.config)
    options = {"max_steps": 10, "learning_rate": 4e-3, "weight_decay": 0.1, "adam_beta2": 0.95, "warmup_steps": 0.05}
    options |= {"lr_scheduler_type": "warmup_stable_decay", "output_dir": str(tmp_path / "trainer")}
    options["lr_scheduler_kwargs"] = {"num_decay_steps": 2, "decay_type": "linear"}
    tokenizer = tasks.tokenizer()
    peers.trainer_for("trainer", set(), theirs, peers.arranged(rows, 8, [10], set()), tokenizer, 8, **options).train()
    ids = torch.tensor([row["input_ids"] for row in rows])
    assert ours(ids, labels=ids).loss.item() == pytest.approx(theirs(ids, labels=ids).loss.item(), abs=1e-5)


def test_the_searches_find_the_best_rate_and_the_steps_to_a_loss():
    assert time_to_loss.best_rate(lambda rate: abs(math.log(rate / 6e-4))) == 5e-4
    for guess in (60, 400, 3000):
        assert time_to_loss.steps_to_reach(-math.log(400), lambda steps: -math.log(steps), guess) == pytest.approx(400)
