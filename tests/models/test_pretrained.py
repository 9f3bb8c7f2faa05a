"""Models that are not like the others still reach their export whole, or are refused."""

import json
import math

import peft
import pytest
import safetensors.torch
import torch
import transformers

import toolkit as tk
from tests.support import models, plain, tasks
from tests.support.tasks import load, logits

SHAPE = models.SHAPE | tasks.IDS


def assert_same(name, exported, model, **options):
    torch.testing.assert_close(logits(name, exported, **options), logits(name, model, **options))


def run_on(name, model, values, tokenizer=None, **changes):
    recipe = tasks.RECIPES[name]
    return recipe.main(recipe.Settings(**values | changes), model, tokenizer)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Roberta", "Bert"])
def test_a_head_of_several_layers_and_a_new_pooler_reach_the_adapter(family, tmp_path):
    """For a model that the recipe loads, and for the user's own."""
    values = tasks.workplace("classify", tmp_path) | {"lora_rank": 2, "max_length": 64}
    config = getattr(transformers, f"{family}Config")(**SHAPE)
    tasks.save_model("classify", tmp_path / "base", models.build(getattr(transformers, f"{family}ForMaskedLM"), config))
    own = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=3)
    run_on("classify", own, values, output_dir=tmp_path / "own")
    assert_same("classify", load("classify", tmp_path / "own/model"), own)
    trained = tasks.run("classify", values)
    again = {"model": tmp_path / "run/model", "eval_only": True, "seed": 5, "output_dir": tmp_path / "again"}
    assert tasks.run("classify", values, **again)["eval_loss"] == pytest.approx(trained["eval_loss"], rel=1e-6)


def test_a_users_adapter_that_leaves_a_new_head_frozen_is_exported_with_that_head(tmp_path):
    values = tasks.workplace("classify", tmp_path)
    base = transformers.AutoModelForSequenceClassification.from_pretrained(values["model"], num_labels=3)
    own = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_lin"]))
    run_on("classify", own, values)
    assert_same("classify", load("classify", tmp_path / "run/model"), own)


def test_an_adapter_on_weights_that_were_saved_from_a_wrapper_loads_as_it_was_trained(tmp_path):
    values = tasks.workplace("finetune", tmp_path) | {"steps": 2, "samples": 0, "lora_rank": 2}
    tasks.save_model("finetune", tmp_path / "base", tasks.decoder(eos_token_id=[257, 261]))
    tasks.run("finetune", values, output_dir=tmp_path / "plain")
    assert (tmp_path / "plain/model/adapter_config.json").exists()
    expected = load("finetune", tmp_path / "plain/model")
    file = tmp_path / "base/model.safetensors"
    weights = {f"module.{name}": weight for name, weight in safetensors.torch.load_file(file).items()}
    file.unlink()
    safetensors.torch.save_file(weights, file, {"format": "pt"})
    with pytest.raises(tk.ToolkitError, match="--adapter-only"):
        tasks.run("finetune", values, adapter_only=True)
    tasks.run("finetune", values)
    assert_same("finetune", transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run/model"), expected)


def test_new_tokens_leave_an_untied_t5_head_as_it_was(tmp_path):
    values, base = tasks.workplace("seq2seq", tmp_path), tasks.encoder_decoder()
    base.lm_head.weight = torch.nn.Parameter(-base.lm_head.weight.detach())
    tasks.save_model("seq2seq", tmp_path / "base", base)
    tasks.run("seq2seq", values, add_tokens=["ka"], learning_rate=0)
    exported = load("seq2seq", tmp_path / "run/model")
    torch.testing.assert_close(logits("seq2seq", exported)[..., :262], logits("seq2seq", base))


def test_new_tokens_of_the_users_tokenizer_train_beside_an_adapter(tmp_path):
    values, tokenizer = tasks.workplace("finetune", tmp_path) | {"lora_rank": 2}, tasks.chat_tokenizer()
    tokenizer.add_tokens(["ka"])
    rows = []
    for rate in (0, 0.01):
        run_on("finetune", None, values, tokenizer, learning_rate=rate, overwrite=True, merge_adapter=True)
        rows.append(load("finetune", tmp_path / "run/model").get_input_embeddings().weight)
    assert (rows[0] != rows[1]).any(1).nonzero().tolist() == [[261], [262]]  # the end of a turn is new to the base too


def test_a_generation_config_that_transformers_would_not_save_is_mended(tmp_path):
    values = tasks.workplace("finetune", tmp_path)
    (tmp_path / "base/generation_config.json").write_text(json.dumps({"temperature": 0.6, "length_penalty": 2.0}))
    tasks.run("finetune", values)
    assert not transformers.GenerationConfig.from_pretrained(tmp_path / "run/model").do_sample


def test_preference_tuning_switches_off_an_adapters_dropout(tmp_path):
    first = {"lora_rank": 2, "lora_dropout": 0.5, "learning_rate": 0.05, "output_dir": tmp_path / "first"}
    tasks.run("finetune", tasks.workplace("finetune", tmp_path), **first)
    tasks.run("preference", tasks.workplace("preference", tmp_path), model=tmp_path / "first/adapter", lora_rank=2)
    assert plain.logged(tmp_path / "run")[1] == pytest.approx(math.log(2), abs=1e-5)


def test_a_branch_may_change_the_seed_but_not_the_adapters_scale(tmp_path):
    values = tasks.workplace("finetune", tmp_path) | {"lora_rank": 2, "add_tokens": ["ka"]}
    tasks.run("finetune", values, stop_after=2)
    values |= {"from_checkpoint": tmp_path / "run/checkpoints/step-2", "output_dir": tmp_path / "branch"}
    with pytest.raises(tk.ToolkitError, match="lora_alpha was 4"):
        tasks.run("finetune", values, lora_alpha=16)
    assert tasks.run("finetune", values, seed=1)["steps_trained"] == 6


def test_what_an_export_could_not_reproduce_is_refused_before_training(tmp_path):
    values, tokenizer = tasks.workplace("finetune", tmp_path), tasks.chat_tokenizer()

    def marked_quantised():
        model = tasks.decoder()
        model.is_quantized = True
        return model

    prompted = peft.get_peft_model(tasks.decoder(), peft.PromptTuningConfig("CAUSAL_LM", num_virtual_tokens=2))
    merge = {"lora_rank": 2, "merge_adapter": True}
    for model, changes, message in (
        (marked_quantised(), merge, "round it away"),
        (marked_quantised(), {}, "Quantised weights cannot be trained"),
        (prompted, {}, "Prompt and prefix tuning"),
    ):
        with pytest.raises(tk.ToolkitError, match=message):
            run_on("finetune", model, values, tokenizer, **changes)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_a_bare_encoder_trains_under_a_loss_of_ones_own_and_its_export_loads(tmp_path, lora_rank):
    tasks.save_model("classify", tmp_path / "base")
    options = {"model": tmp_path / "base", "output_dir": tmp_path / "run", "steps": 2, "learning_rate": 0.01}
    base = tk.Pretrained(tk.FinetuneSettings(lora_rank=lora_rank, precision="fp32", **options), "encoder")
    model = base.load(tk.create_accelerator("fp32"))
    ids = torch.tensor([[5, 6, 7]] * 2)
    before = model.eval()(ids).last_hidden_state
    tk.Run(model, list(ids), lambda model, ids: model(ids)[0][:, 0, 0], base.settings, tokenizer=base.tokenizer).fit()
    exported = transformers.AutoModel.from_pretrained(tmp_path / "run/model")(ids).last_hidden_state
    torch.testing.assert_close(exported, model.eval()(ids).last_hidden_state)
    assert base.labels is None
    assert not torch.allclose(exported, before, atol=1e-3)
