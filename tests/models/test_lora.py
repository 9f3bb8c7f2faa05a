"""LoRA on hybrid, mixture-of-experts and multimodal models, against plain peft."""

import re

import peft
import pytest
import torch
import transformers
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

import toolkit as tk
from recipes import finetune
from tests.support import models, plain, tasks
from tests.support.processes import launch
from toolkit.settings.fields import values_of

TEXT = models.SHAPE | tasks.IDS | {"num_key_value_heads": 2, "head_dim": 8, "eos_token_id": [tasks.EOS, 261]}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
ROUTING = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
MIXTURE = ROUTING | {"num_experts": 4, "moe_intermediate_size": 8}
TOWER = {"hidden_size": 16, "intermediate_size": 16}
CONFIGS = {
    "qwen3_5": {
        "text_config": TEXT | HYBRID,
        "vision_config": TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 16, "patch_size": 2},
    },
    "qwen3_next": TEXT | HYBRID | MIXTURE | {"shared_expert_intermediate_size": 8},
    "qwen3_moe": TEXT | MIXTURE,
    "gpt_oss": TEXT | ROUTING | {"num_local_experts": 4, "sliding_window": 4},
    "gemma3": {
        "text_config": TEXT | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
        "vision_config": TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32},
        "mm_tokens_per_image": 4,
    },
}
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
WITHOUT_TOWER = {"target_modules": "all-linear", "exclude_modules": r"model\.(visual|vision_tower)\..*"}
ROWS = models.rows(5)


def auto_class(kind):
    is_multimodal = "vision_config" in CONFIGS[kind]
    return transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM


def workplace(kind, folder, dtype=torch.float32):
    values = tasks.workplace("finetune", folder) | {"lora_rank": 2, "samples": 0, "steps": 2}
    base = models.build(auto_class(kind).from_config, transformers.AutoConfig.for_model(kind, **CONFIGS[kind]))
    return values | {"model": tasks.save_model("finetune", folder / kind, base.to(dtype))}


def load(values, **changes):
    settings = finetune.Settings(**values | changes)
    return tk.Pretrained(settings, "causal").load(tk.create_accelerator(settings.precision)), settings


def trainable(model):
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def plain_loss(model, has_experts):
    """Each example runs alone, and the balancing loss covers all their tokens."""
    loss = plain.mean_loss(model, ROWS)
    if not has_experts:
        return loss
    outputs = [model(torch.tensor([row["input_ids"]]), output_router_logits=True) for row in ROWS]
    by_layer = tuple(map(torch.cat, zip(*(output.router_logits for output in outputs), strict=True)))
    return loss + 0.5 * load_balancing_loss_func(by_layer, 4, 2)


@pytest.mark.parametrize(
    ("kind", "targets", "in_peft"),
    [
        ("qwen3_5", [], WITHOUT_TOWER),
        ("qwen3_next", [], {"target_modules": "all-linear"}),
        ("qwen3_moe", [], {"target_modules": "all-linear"}),
        ("gpt_oss", ["all-linear", "experts"], {"target_modules": ATTENTION, "target_parameters": EXPERTS}),
        ("gemma3", [], WITHOUT_TOWER),
    ],
)
def test_an_update_equals_plain_pefts_and_both_exports_give_its_logits(kind, targets, in_peft, tmp_path):
    """The run pads its rows, so a leak through a recurrent layer would change the update."""
    values = workplace(kind, tmp_path) | {"steps": 1, "micro_batch_size": 3, "max_grad_norm": 0, "warmup": 0}
    model, settings = load(values, lora_targets=targets, adapter_only=True)
    config = peft.LoraConfig(r=2, lora_alpha=4, **in_peft)
    expected = peft.get_peft_model(auto_class(kind).from_pretrained(values["model"]), config)
    assert trainable(model).keys() == trainable(expected).keys()
    torch.manual_seed(0)
    for name, weight in trainable(model).items():
        trainable(expected)[name].data.copy_(weight.data.normal_(std=0.1))  # A has no gradient while B is zero.

    packed = [{"input_ids": [5, 6, 7, 8, 9, 10], "position_ids": [0, 1, 2, 0, 1, 2]}]
    if kind in ("qwen3_5", "qwen3_next"):
        with pytest.raises(tk.ToolkitError, match="cannot keep packed documents apart"):
            tk.CausalLM().check(model, packed)
    else:
        objective = tk.CausalLM()
        objective.check(model, packed)
        alone = sum(plain.summed_loss(expected, {"input_ids": ids})[0] for ids in ([5, 6, 7], [8, 9, 10]))
        torch.testing.assert_close(objective(model, objective.collate(packed)).sums.sum(), alone)

    run = tk.Run(model, ROWS, tk.CausalLM(), settings, optimizer=torch.optim.SGD(trainable(model).values(), lr=0.5))
    run.fit()
    plain_loss(expected, "router_aux_loss_coef" in CONFIGS[kind]).backward()
    torch.optim.SGD(trainable(expected).values(), lr=0.5).step()
    assert all(weight.grad.any() for weight in trainable(expected).values())
    torch.testing.assert_close(trainable(model), trainable(expected))

    run.export(merge=True)
    for folder in ("model", "adapter"):
        exported = auto_class(kind).from_pretrained(tmp_path / "run" / folder)
        torch.testing.assert_close(tasks.logits("finetune", exported), tasks.logits("finetune", expected))


def adapted(model):
    """Name the adapted layers and weights without the model's prefixes."""
    names = model.targeted_module_names + model.targeted_parameter_names
    return {re.sub(r"^model\.(language_model\.)?(layers\.)?", "", name) for name in names}


def test_targets_select_parts_and_exclude_them(tmp_path):
    values = workplace("qwen3_next", tmp_path)
    shared = [f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down")]
    for targets, wanted in {
        "layers.1 !self_attn !shared_expert*": [f"1.mlp.{name}" for name in EXPERTS],
        "experts.gate_up_proj q_proj !layers.0": ["1.mlp.experts.gate_up_proj", "1.self_attn.q_proj"],
        "!*_attn !layers.0 !experts !*gate": [f"1.{name}" for name in shared],
    }.items():
        assert adapted(load(values, lora_targets=targets.split())[0]) == set(wanted)
    for changes, message in [
        ({"lora_targets": ["all-linear", "expert"]}, "no layer 'expert'. It has down_proj, experts, gate_proj"),
        ({"lora_targets": ["all-linear", "!expert"]}, "'!expert' matches no weight"),
        ({"lora_targets": ["q_proj", "!self_attn"]}, "nothing to adapt"),
        ({"lora_targets": ["conv1d"]}, "LoRA does not fit"),
        ({"lora_dropout": 0.1}, "no dropout for experts"),
    ]:
        with pytest.raises(tk.ToolkitError, match=message):
            load(values, **changes)


def test_an_adapter_without_the_experts_loads_without_them(tmp_path):
    """peft shortens a list of 20 layers or more to their endings, and the shared expert's match the others too."""
    values = workplace("qwen3_next", tmp_path) | {"lora_targets": ["!experts", "!gate"], "steps": 1}
    deeper = CONFIGS["qwen3_next"] | {"num_hidden_layers": 3, "layer_types": ["full_attention"] * 3}
    base = models.build(transformers.Qwen3NextForCausalLM, transformers.Qwen3NextConfig(**deeper))
    tasks.save_model("finetune", values["model"], base)
    tasks.run("finetune", values)
    tasks.run("finetune", values, model=tmp_path / "run/model", output_dir=tmp_path / "again")
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "again/model")
    assert (len(loaded.targeted_module_names), loaded.targeted_parameter_names) == (24, [])
    with pytest.raises(tk.ToolkitError, match="has an adapter already"):
        load(values, model=tmp_path / "run/model", lora_targets=["!self_attn"], output_dir=tmp_path / "other")


def test_the_adapted_share_and_the_large_parts_that_are_left_are_printed(tmp_path, capsys):
    values = workplace("gpt_oss", tmp_path)
    base = transformers.AutoModelForCausalLM.from_pretrained(values["model"])
    total = base.num_parameters()
    attention = 2 * 4 * 16 * 16 / total
    experts = sum(weight.numel() for layer in base.model.layers for weight in layer.mlp.experts.parameters()) / total
    load(values)
    assert [line.strip() for line in capsys.readouterr().out.splitlines()] == [
        f"LoRA    adapts layers with {attention:.2%} of the model's {total:,} weights",
        f"{attention:.2%} in self_attn: k_proj, o_proj, q_proj, v_proj",
        f"Not adapted: experts ({experts:.2%})",
        "To adapt a part, name it, as in --lora-targets all-linear experts",
    ]


def test_a_stored_run_with_an_adapter_on_its_vision_tower_resumes(tmp_path, monkeypatch):
    def without_the_setting(*arguments):
        return {name: value for name, value in values_of(*arguments).items() if name != "adapts_towers"}

    values = workplace("gemma3", tmp_path)
    with_tower = load(values, lora_targets=["all-linear", "vision_tower"])[0]
    in_peft = peft.LoraConfig(r=2, target_modules="all-linear")
    expected = peft.get_peft_model(auto_class("gemma3").from_pretrained(values["model"]), in_peft)
    assert adapted(with_tower) == adapted(expected) == adapted(load(values, adapts_towers=True)[0])

    tasks.run("finetune", values, adapts_towers=True, output_dir=tmp_path / "unbroken")
    with monkeypatch.context() as earlier:  # The run is stored without the setting.
        for module in ("folder", "resume"):
            earlier.setattr(f"toolkit.run.{module}.values_of", without_the_setting)
        tasks.run("finetune", values, adapts_towers=True, stop_after=1)
    assert "adapts_towers" not in (tmp_path / "run/config.json").read_text()
    tasks.run("finetune", values)
    plain.assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_adapted_experts_stay_in_bf16_and_resume_with_gradient_checkpointing(tmp_path):
    values = workplace("gpt_oss", tmp_path, torch.bfloat16) | {"precision": "bf16", "lora_targets": ["experts"]}
    model, settings = load(values, output_dir=tmp_path / "tried")
    tk.Run(model, ROWS, tk.CausalLM(), settings).fit()
    kinds = {(weight.requires_grad, weight.dtype) for weight in model.parameters()}
    assert kinds == {(True, torch.float32), (False, torch.bfloat16)}
    assert all(weight.any() for weight in trainable(model).values())

    tasks.run("finetune", values, output_dir=tmp_path / "unbroken")
    tasks.run("finetune", values, gradient_checkpointing=True, stop_after=1)
    tasks.run("finetune", values, gradient_checkpointing=True)
    plain.assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def train_whole_and_then_sharded(values):
    tasks.run("finetune", values, stop_after=2)
    tasks.run("finetune", values, shard=True)


@pytest.mark.slow
def test_adapted_experts_train_the_same_on_two_processes(tmp_path):
    values = workplace("qwen3_next", tmp_path) | {"steps": 4, "gradient_checkpointing": True}
    tasks.run("finetune", values, output_dir=tmp_path / "one")
    launch(2, train_whole_and_then_sharded, values)
    plain.assert_same_run(tmp_path / "run", tmp_path / "one", tolerance=1e-5)
    exports = [tasks.logits("finetune", tasks.load("finetune", tmp_path / name / "model")) for name in ("run", "one")]
    torch.testing.assert_close(*exports, atol=1e-4, rtol=0)
