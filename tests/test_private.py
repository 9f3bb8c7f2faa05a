"""Each private name of a dependency still means what `toolkit/base/private.py` takes it to mean."""

import re
from datetime import timedelta
from importlib import import_module

import datasets
import pytest
import torch
import transformers
from accelerate import Accelerator, InitProcessGroupKwargs
from torch import nn

import toolkit as tk
from tests.support import models
from tests.support.processes import ROOT, launch
from toolkit.base import private


def test_every_name_is_pinned_here():
    tests = (ROOT / "tests/test_private.py").read_text(encoding="utf-8")
    names = re.findall(r"^(?:def )?([a-zA-Z]\w+)(?:\(| =)", (ROOT / "toolkit/base/private.py").read_text(), re.M)
    assert [name for name in names if f"private.{name}" not in tests] == []


def test_accelerate():
    accelerator = tk.create_accelerator("bf16")
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert not private.has_autocast(model)
    prepared = accelerator.prepare(model, optimizer, scheduler)
    accelerator.register_for_checkpointing(scheduler)
    kinds = ["models", "optimizers", "schedulers", "custom_objects"]
    assert [private.prepared(accelerator, kind) for kind in kinds] == [[item] for item in (*prepared, scheduler)]
    assert private.has_autocast(model)
    private.set_accelerator_state({})
    assert (Accelerator(cpu=True, mixed_precision="no").mixed_precision, accelerator.mixed_precision) == ("no", "bf16")


def test_modules():
    model = nn.Sequential(nn.BatchNorm1d(1))
    layer = model[0]
    assert vars(model)[private.SUBMODULES] == {"0": layer}
    assert list(vars(layer)[private.PARAMETERS]) == ["weight", "bias"]
    assert "running_mean" in vars(layer)[private.BUFFERS]
    layer.register_forward_pre_hook(min)
    layer.register_forward_hook(max)
    layer.register_full_backward_pre_hook(sum)
    layer.register_full_backward_hook(len)
    layer.register_state_dict_pre_hook(abs)
    kinds = [*private.FORWARD_HOOKS, *private.BACKWARD_HOOKS, private.STATE_DICT_HOOKS]
    assert [list(vars(layer)[kind].values()) for kind in kinds] == [[min], [max], [sum], [len], [abs]]
    tables = private.hook_tables([layer])
    with nn.modules.module.register_module_forward_hook(any):
        assert {hook for table in tables for hook in table.values()} == {min, max, sum, len, any}
    assert vars(torch.compile(layer))[private.SUBMODULES][private.COMPILED_ORIGINAL] is layer
    assert not private.is_compiled_in_place(layer)
    layer.compile()
    assert private.is_compiled_in_place(layer)


def test_tensors():
    tensor = torch.ones(1)
    private.foreach_mul_([tensor], 3)
    private.foreach_add_([tensor], [tensor])
    private.foreach_lerp_([tensor], [torch.zeros(1)], 0.5)
    assert private.foreach_lerp([tensor], [torch.ones(1)], 0.5) == (2,)
    assert private.softmax_backward(torch.eye(2)[0], torch.ones(2) / 2, 0, torch.float32).tolist() == [0.25, -0.25]
    assert (private.write_count(tensor), private.write_count("text")) == (3, 0)
    assert private.viewed_tensor(tensor[:1]) is tensor
    nested = private.tree_map_only(int, str, {"a": [1, None]})
    assert (private.tree_leaves(nested), private.tree_any(bool, nested)) == (["1", None], True)


@pytest.mark.parametrize("kind", ["CosineAnnealingWarmRestarts", "StepLR"])
def test_schedulers(kind):
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), 1.0)
    scheduler = getattr(torch.optim.lr_scheduler, kind)(optimizer, 2)
    before = scheduler.state_dict()
    optimizer.step()
    for _ in range(3):
        scheduler.step()
    changed = {name for name, value in scheduler.state_dict().items() if value != before[name]}
    assert "last_epoch" in changed <= private.SCHEDULER_POSITION


def test_the_compiler():
    for module, name, value in private.COMPILER_OPTIONS:
        with import_module(module).patch(name, value):
            assert getattr(import_module(module), name) == value
    kernel = import_module("torch._inductor.codegen.cpp").CppKernel
    with private.without_cascade_sums():
        assert not kernel.need_use_acc_helper(None, "sum", torch.float32, False)
    graphs = []
    double = torch.compile(lambda x: 2 * x, backend=lambda graph, _: graphs.append(graph) or graph)
    for size in (2, 3):
        tensor = torch.ones(size)
        private.mark_dynamic(tensor, 0)
        double(tensor)
    assert len(graphs) == 1


def under_ddp():
    accelerator = tk.create_accelerator(
        "fp32", kwargs_handlers=[InitProcessGroupKwargs("gloo", timeout=timedelta(seconds=77))]
    )
    assert private.training_timeout(accelerator.device).total_seconds() == 77
    model = nn.Linear(1, 1)
    model.bias.requires_grad_(False)
    ddp = accelerator.prepare(model)
    running = []
    model.register_forward_pre_hook(lambda *_: running.append(private.running_ddp()))
    ddp(torch.ones(1)).backward()
    assert (running, private.running_ddp(), private.has_final_buckets(ddp)) == ([ddp], None, False)
    assert [weight is model.weight for weight in private.reduced_weights(ddp)] == [True]
    private.rebuild_buckets(ddp)
    assert private.has_final_buckets(ddp)
    private.reset_reducer(ddp)
    assert ddp.reducer._rebuild_buckets() is False


def under_fsdp():
    from torch.distributed.fsdp import fully_shard

    tk.create_accelerator("fp32")
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model.unused = nn.Parameter(torch.ones(2))
    fully_shard(model[0])
    fully_shard(model, reshard_after_forward=False)
    private.fsdp_reduce_unused_weights(model, [model[0]])
    private.fsdp_initialise(model)
    assert model[0]._get_fsdp_state()._is_root is False
    assert getattr(model[0], private.FSDP_MARK)
    assert any(name.startswith(private.FSDP_STATE_PREFIX) for name in vars(model))
    assert getattr(model[0].weight, private.LOCAL_TENSOR).shape == (1, 2)
    model.double()
    private.fsdp_refresh(model)
    model.float()
    private.fsdp_refresh(model)
    model(torch.ones(2)).sum().backward()
    assert model.unused.grad.full_tensor().tolist() == [0, 0]
    model(torch.ones(2))
    assert type(model.unused) is nn.Parameter
    private.fsdp_reset_iteration(model)
    assert type(model.unused).__name__ == "DTensor"


@pytest.mark.parametrize("pinned", [under_ddp, under_fsdp])
def test_distributed(pinned):
    assert launch(2, pinned) == [None, None]


def test_transformers_and_datasets():
    import peft

    model = models.llama()
    vars(model.config)[private.ATTENTION] = "eager"
    assert model.config._attn_implementation == "eager"
    vars(model)[private.SWAPS_KERNELS] = True
    assert model.use_kernels
    vars(model)[private.SWAPS_KERNELS] = False
    assert "LlamaDecoderLayer" in getattr(model, private.BLOCK_CLASSES)
    model.add_adapter(peft.LoraConfig(r=1))
    assert getattr(model, private.HAS_ADAPTER)
    assert private.auto_class_takes(transformers.AutoModelForCausalLM, model.config)
    assert not private.auto_class_takes(transformers.AutoModelForSeq2SeqLM, model.config)
    prints = [private.dataset_fingerprint(datasets.Dataset.from_dict({"a": [value]})) for value in (1, 1, 2)]
    assert prints[0] == prints[1] != prints[2]


def test_the_product_of_experts():
    multiply = getattr(import_module("transformers.integrations.moe"), private.EXPERTS_PRODUCT)
    tokens, weight = torch.randn(3, 8), torch.randn(2, 8, 8)
    expected = torch.cat([tokens[:1] @ weight[0], tokens[1:] @ weight[1]])
    torch.testing.assert_close(multiply(tokens, weight, offs=torch.tensor([1, 3], dtype=torch.int32)), expected)


def test_a_models_optional_file(tmp_path):
    (tmp_path / "modules.json").write_text("[]")
    assert private.file_if_any(str(tmp_path), "modules.json", None) == str(tmp_path / "modules.json")
    assert private.file_if_any(str(tmp_path), "1_Pooling/config.json", None) is None


def test_a_forgotten_renaming_is_not_undone_on_saving(tmp_path):
    import safetensors.torch
    import transformers

    model = models.llama()
    model.save_pretrained(tmp_path, state_dict={f"old.{name}": weight for name, weight in model.state_dict().items()})
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, key_mapping={"^old\\.": ""})
    private.forget_renamings(loaded, ["^old\\."])
    loaded.save_pretrained(tmp_path / "again")
    assert safetensors.torch.load_file(tmp_path / "again/model.safetensors").keys() == model.state_dict().keys()
