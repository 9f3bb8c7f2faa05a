"""The preference losses, beside TRL's."""

import copy
import json
from functools import partial
from types import SimpleNamespace

import datasets
import pytest
import torch

import toolkit as tk
from recipes import preference
from tests.support import models, plain, tasks
from toolkit.checkpoint.folder import Checkpoint

IDS = [row["input_ids"] for row in models.rows(15)]
TRIPLES = [dict(zip(("prompt_ids", "chosen_ids", "rejected_ids"), IDS[at::5], strict=True)) for at in range(5)]


def row(triple, side):
    prompt, reply = triple["prompt_ids"], triple[f"{side}_ids"]
    return {"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply}


def trls_loss(name, model, reference, folder):
    """TRL's ORPO also trains on the prompt, so its first term is the paper's: the chosen reply's mean cross-entropy."""
    import trl
    from trl.experimental import cpo, orpo

    if name in ("dpo", "ipo"):
        kind = "sigmoid" if name == "dpo" else name
        config = trl.DPOConfig(folder, loss_type=kind, beta=0.3, use_cpu=True, bf16=False, report_to=[])
        config.gradient_checkpointing = False
        data = datasets.Dataset.from_list(tasks.records("preference", 1))
        peer = trl.DPOTrainer(model, reference, config, train_dataset=data, processing_class=tasks.chat_tokenizer())
        return peer.compute_loss(peer.model, peer.data_collator(TRIPLES))
    chosen, rejected = (
        torch.stack([-plain.mean_loss(model, [row(triple, side)]) for triple in TRIPLES])
        for side in ("chosen", "rejected")
    )
    peer = SimpleNamespace(beta=0.3, loss_type=name, simpo_gamma=1.0, alpha=0.0, label_smoothing=0.0)
    peer.accelerator = SimpleNamespace(device="cpu")
    if name == "simpo":
        return cpo.CPOTrainer.cpo_loss(peer, chosen, rejected)[0].mean()
    return (-chosen - orpo.ORPOTrainer.odds_ratio_loss(peer, chosen, rejected)[0]).mean()


@pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")
@pytest.mark.parametrize("name", ["dpo", "ipo", "simpo", "orpo"])
def test_the_loss_and_its_gradient_are_trls(name, tmp_path):
    model, reference = tasks.decoder(), tasks.decoder(initializer_range=0.25)
    theirs = copy.deepcopy(model)
    expected = trls_loss(name, theirs, copy.deepcopy(reference), tmp_path / "trl")
    expected.backward()

    values = {"loss": name, "beta": 0.3, "batch_size": 5, "micro_batch_size": 2, "precision": "fp32"}
    settings = preference.Settings(**values, steps=1, output_dir=tmp_path / "run")
    pairs = [{side: row(triple, side) for side in ("chosen", "rejected")} for triple in TRIPLES]
    is_free = name in preference.REFERENCE_FREE
    if not is_free:
        pairs = tk.with_reference(tk.create_accelerator("fp32"), reference, pairs, settings)
    objective = tk.DPO(0.3, loss=partial(preference.loss, settings=settings), reference_free=is_free)
    run = tk.Run(model, pairs, objective, settings)
    for batch in run:
        scores = run.backward(batch)
        assert scores.loss == pytest.approx(expected.item(), rel=1e-5)
        torch.testing.assert_close(plain.gradients(model), plain.gradients(theirs))
        run.update(scores)


def test_orpo_is_finite_for_a_reply_that_is_certain():
    policy = torch.tensor([[0.0, -3.0], [-3.0, 0.0]], requires_grad=True)
    losses = preference.loss(policy, None, torch.ones(2, 2), preference.Settings(loss="orpo")).sums
    losses.sum().backward()
    assert losses.isfinite().all()
    assert policy.grad.isfinite().all()


def test_a_loss_with_no_reference_scores_none_and_its_export_remembers_it(tmp_path, monkeypatch):
    monkeypatch.setattr(tk, "with_reference", None, raising=False)
    monkeypatch.setattr(tk.Pretrained, "load_reference", None)
    values = tasks.workplace("preference", tmp_path) | {"steps": 2, "loss": "simpo", "simpo_gamma": 0.4}
    with pytest.raises(tk.ToolkitError, match="uses no reference model"):
        tasks.run("preference", values, reference_model=values["model"])
    trained = pytest.approx(tasks.run("preference", values)["eval_loss"], abs=1e-6)
    assert json.loads((tmp_path / "run/config.json").read_text())["beta"] == 2.0
    assert tasks.run("preference", values, eval_only=True)["eval_loss"] == trained
    export = {"model": tmp_path / "run/model", "eval_data": values["eval_data"], "output_dir": tmp_path / "scored"}
    assert tasks.run("preference", export, eval_only=True)["eval_loss"] == trained


def test_orpo_with_lora_trains_a_stop_token_that_the_base_has_not_learnt(tmp_path):
    values = tasks.workplace("preference", tmp_path) | {"steps": 1, "loss": "orpo", "lora_rank": 2}
    tasks.run("preference", values, merge_adapter=True)
    before, after = (tasks.load("preference", tmp_path / name).lm_head.weight for name in ("base", "run/model"))
    assert (before != after).any(1).nonzero().flatten().tolist() == [261]


def test_a_run_from_before_the_choice_of_loss_goes_on_only_as_dpo(tmp_path):
    """Such a run's recipe had the library's settings, which have no `loss`."""
    values = tasks.workplace("preference", tmp_path) | {"steps": 3, "dropout": 0}
    with tk.Job(tk.PreferenceSettings(**values, stop_after=1)) as job:
        base = tk.Pretrained(job.settings, "causal")
        encoder = tk.PreferenceEncoder(base.tokenizer, base.settings)
        train, _ = job.load_examples(encoder)
        model = base.load(job.accelerator)
        train = tk.with_reference(job.accelerator, model, train, base.settings)
        job.start(model, train, tk.DPO(), tokenizer=base.tokenizer).fit()
    assert "loss" not in Checkpoint.read(tmp_path / "run/checkpoints/step-1").info["command"]["identity"]
    with pytest.raises(tk.ToolkitError, match="--loss was dpo and is now ipo"):
        tasks.run("preference", values, loss="ipo")
    tasks.run("preference", values)
    tasks.run("preference", values, output_dir=tmp_path / "unbroken")
    assert plain.logged(tmp_path / "run") == plain.logged(tmp_path / "unbroken")
