"""What a `Run` does only on a GPU, on the emulated one."""

import weakref
from contextlib import redirect_stderr
from io import StringIO

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel, varlen

import toolkit as tk
from tests.support import cuda, models, plain, tasks
from tests.support.runs import TRAIN, settings
from tests.tasks.test_decoders import tiny
from toolkit.run.batches import Batcher

pytestmark = pytest.mark.slow

DOCUMENTS = [[5, 3, 8], [16], [1, 15], [2, 2, 12]]
PACKED = [
    row | {"position_ids": [place for length in lengths for place in range(length)]}
    for row, lengths in zip(models.rows(4, lengths=[16] * 4), DOCUMENTS, strict=True)
]
RAGGED = models.rows(4, lengths=[13, 9, 9, 3])
ALIKE = [{"input_ids": [5, 6, 7, *row["input_ids"]]} for row in RAGGED]
GROUPED = {"enable_gqa": True} if "enable_gqa" in varlen.varlen_attn.__kwdefaults__ else {}
DECODERS = {
    "grouped heads": lambda: tiny("llama", num_key_value_heads=1),
    "sliding window": lambda: tiny("mistral", sliding_window=4),
    "normalised heads": lambda: tiny("qwen3"),
}


def documents_of(rows):
    for row in rows:
        starts = [place for place, position in enumerate(row.get("position_ids", [0])) if position == 0]
        for start, end in zip(starts, [*starts[1:], None], strict=True):
            yield {"input_ids": row["input_ids"][start:end]}


def one_step(folder, kind, rows, sabotage=None):
    """The step's loss and gradient, the lengths that flash attention got, how many dense masks sdpa got, and notes."""
    kernel, sdpa, masks = varlen.varlen_attn, F.scaled_dot_product_attention, []
    if sabotage == "wrong":
        varlen.varlen_attn = lambda query, *args, **options: 2 * kernel(query, *args, **options | GROUPED)
    elif sabotage == "missing":
        del varlen.varlen_attn
    model = DECODERS[kind]()
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    options = {"steps": 1, "batch_size": 4, "micro_batch_size": 4, "precision": "fp16", "max_grad_norm": 0, "warmup": 0}
    accelerator = tk.create_accelerator("fp16")
    accelerator.scaler = torch.amp.GradScaler(init_scale=256)
    with redirect_stderr(StringIO()) as notes:
        run = tk.Run(
            model, rows, tk.CausalLM(), settings(folder, **options), optimizer=optimizer, accelerator=accelerator
        )
    cuda.attention.calls.clear()
    F.scaled_dot_product_attention = lambda *args, **options: (
        masks.append(options["attn_mask"]) or sdpa(*args, **options)
    )
    (scores,) = map(run.step, run)
    before = DECODERS[kind]().state_dict()
    gradient = torch.cat([(before[name] - weight.cpu()).flatten() for name, weight in model.state_dict().items()])
    return scores.loss, gradient, cuda.attention.calls, sum(mask is not None for mask in masks), notes.getvalue()


def assert_plain_results(kind, rows, loss, gradient):
    """To fp16's rounding, of each document by itself in fp32."""
    model = DECODERS[kind]()
    expected = plain.mean_loss(model, list(documents_of(rows)))
    slope = torch.cat([part.flatten() for part in torch.autograd.grad(expected, list(model.parameters()))])
    assert loss == pytest.approx(expected.item(), rel=2**-11)
    assert (gradient - slope).norm() < 2**-8 * slope.norm()


@pytest.mark.parametrize("kind", DECODERS)
@pytest.mark.parametrize(
    ("rows", "lengths"),
    [(PACKED, [1, 2, 2, 3, 5, 7, 11, 14, 15]), (RAGGED, [2, 8, 8, 12]), (ALIKE, [5, 11, 11, 15])],
    ids=["packed", "ragged", "one beginning"],
)
def test_packed_and_ragged_rows_get_flash_attention_and_no_mask(tmp_path, kind, rows, lengths):
    """No target follows a row's last token, so that one is left out."""
    ((loss, gradient, calls, masks, notes),) = cuda.launch(1, one_step, tmp_path, kind, rows)
    assert_plain_results(kind, rows, loss, gradient)
    assert ([sorted(call) for call in calls], masks, notes) == ([lengths] * 2, 0, "")


@pytest.mark.parametrize("sabotage", ["wrong", "missing"])
def test_a_flash_kernel_that_fails_its_trial_costs_a_note_and_not_the_result(tmp_path, sabotage):
    ((loss, gradient, calls, masks, notes),) = cuda.launch(1, one_step, tmp_path, "sliding window", PACKED, sabotage)
    assert_plain_results("sliding window", PACKED, loss, gradient)
    assert (calls, masks, notes.count("the flash kernel does not suit")) == ([], 2, 1)


def train_on_changed_batches(folder):
    run = tk.Run(models.llama(), RAGGED, tk.CausalLM(), settings(folder, steps=1, batch_size=4, micro_batch_size=4))
    for window in run:
        (batch,) = window
        batch["shift_labels"][0, :5] = -100
        batch["shift_labels"][3, 1] = 7
        return run.step(window).loss


def test_labels_that_the_loop_changes_on_the_device_are_the_ones_trained_on(tmp_path):
    rows = [row | {"labels": list(row["input_ids"])} for row in RAGGED]
    rows[0]["labels"][1:6], rows[3]["labels"][2] = [-100] * 5, 7
    expected = plain.mean_loss(models.llama(), rows).item()
    assert cuda.launch(1, train_on_changed_batches, tmp_path) == [pytest.approx(expected, abs=1e-5)]


def order_of_work(folder, fails_at=None):
    events, window = [], Batcher.window

    def watched(*arguments):
        events.append(f"batch after {len(cuda.waits)} waits")
        if len(events) == fails_at:
            raise ValueError("a bad row")
        return window(*arguments)

    run = tk.Run(models.llama(), TRAIN, tk.CausalLM(), settings(folder, steps=3, batch_size=2))
    Batcher.window = watched
    cuda.waits.clear()
    try:
        for batch in run:
            run.step(batch)
            events.append(f"step {run.steps_done}")
    except ValueError as error:
        events.append(str(error))
    return events


def test_the_next_batch_is_made_while_the_device_works_and_its_error_waits_for_its_step(tmp_path):
    ahead = ["batch after 0 waits", "batch after 0 waits", "step 1", "batch after 2 waits", "step 2"]
    assert cuda.launch(1, order_of_work, tmp_path / "a") == [[*ahead, "step 3"]]
    assert cuda.launch(1, order_of_work, tmp_path / "b", fails_at=4) == [[*ahead, "a bad row"]]


class Growing(list):
    limit = 3

    def __getitem__(self, index):
        return {"input_ids": super().__getitem__(index)["input_ids"][: self.limit]}


def follow_a_curriculum(folder):
    """The targets in each step, where the loop changes the data; and where it changes a built-in objective."""
    data, counts = Growing(models.rows(4, lengths=[9] * 4)), []
    run = tk.Run(models.llama(), data, tk.CausalLM(), settings(folder / "data", steps=3, batch_size=1))
    for batch in run:
        counts.append(run.step(batch).count)
        data.limit += 2
    masking = tk.MaskedLM(models.WordPieces(), 1.0)
    run = tk.Run(models.bert(), list(data), masking, settings(folder / "masks", steps=3, batch_size=1))
    for batch in run:
        counts.append(run.step(batch).count)
        masking.probability = 1.0 if run.steps_done == 2 else 1e-9
    return counts


def test_what_the_loop_changes_between_steps_reaches_the_very_next_batch(tmp_path):
    assert cuda.launch(1, follow_a_curriculum, tmp_path) == [[2, 4, 6, 9, 0, 9]]


def backend_options(folder, preset, **changes):
    """As the loss function sees them in a step and in the last evaluation, and as they are left."""
    products, seen = torch.backends.cuda.matmul, []
    if preset:
        products.fp32_precision = preset

    def state():
        return products.fp32_precision, torch.are_deterministic_algorithms_enabled()

    def loss_fn(model, batch):
        seen.append(state())
        return model(batch)[:, 0]

    tk.Run(
        nn.Linear(1, 1), torch.ones(2, 1), loss_fn, settings(folder, steps=1, **changes), valid=[torch.ones(1)]
    ).fit()
    return seen[0], seen[-1], state()


@pytest.mark.parametrize("preset", [None, "ieee", "tf32"])
def test_tf32_is_on_during_the_steps_whatever_was_set_before(tmp_path, preset):
    ((in_step, _, afterwards),) = cuda.launch(1, backend_options, tmp_path, preset, tf32=True)
    assert (in_step[0], afterwards[0]) == ("tf32", preset or "none")


def precision_in_first_pass(folder):
    """The trial comes first. The user has switched TF32 on, and cuDNN's convolutions use it by default."""
    torch.backends.cuda.matmul.allow_tf32 = True
    switches, seen = (torch.backends.cuda.matmul, torch.backends.cudnn.conv), StringIO()  # a list would be put back

    def loss_fn(model, batch):
        output = model(batch)
        print(output.dtype, *(switch.fp32_precision for switch in switches), file=seen)
        return output[:, 0]

    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1).requires_grad_(False).bfloat16())
    tk.Run(model, torch.ones(2, 1), loss_fn, settings(folder, steps=1, precision="bf16")).fit()
    first, *_, last = seen.getvalue().splitlines()
    return first, last


def test_a_trial_runs_in_fp32_without_tf32(tmp_path):
    expected = "torch.float32 ieee ieee", "torch.bfloat16 tf32 tf32"
    assert cuda.launch(1, precision_in_first_pass, tmp_path) == [expected]


def cudnn_allowed(folder, name):
    """At each call of sdpa, in a recipe's training, --eval-only and --predict. Each launch begins with it allowed."""
    sdpa, seen = F.scaled_dot_product_attention, {}

    def watched(*args, **options):
        seen.setdefault(stage, set()).add(torch.backends.cuda.cudnn_sdp_enabled())
        return sdpa(*args, **options)

    F.scaled_dot_product_attention = watched
    values = tasks.workplace(name, folder) | {"steps": 1}
    stages = {"train": {}}
    if name == "finetune":
        stages["score"] = {"eval_only": True}
        stages["predict"] = {"predict": [tasks.write_jsonl(folder / "new.jsonl", [{"prompt": "Hi"}])]}
    for stage, changes in stages.items():
        torch.backends.cuda.enable_cudnn_sdp(True)
        tasks.run(name, values, **changes)
        assert stage in seen
    return set().union(*seen.values())


@pytest.mark.parametrize("name", ["finetune", "preference"])
def test_attention_never_runs_with_cudnn_allowed(tmp_path, name):
    assert cuda.launch(1, cudnn_allowed, tmp_path, name) == [{False}]


def cudnn_chosen(folder):
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH]):
        tk.Run(models.llama(), TRAIN, tk.CausalLM(), settings(folder, steps=1)).fit()
        return torch.backends.cuda.cudnn_sdp_enabled()


def test_back_ends_that_the_user_has_chosen_stay(tmp_path):
    assert cuda.launch(1, cudnn_chosen, tmp_path) == [True]


@pytest.mark.parametrize("deterministic", [False, True])
def test_deterministic_kernels_are_on_in_steps_and_evaluations_if_asked_for(tmp_path, deterministic):
    (states,) = cuda.launch(1, backend_options, tmp_path, None, deterministic=deterministic)
    assert states == (("none", deterministic), ("none", deterministic), ("none", False))


def traffic_of_a_step(folder, **changes):
    run = tk.Run(models.llama(), TRAIN, tk.CausalLM(), settings(folder, steps=3, batch_size=16, **changes))
    for batch in run:
        cuda.traffic.clear()
        run.step(batch)
        sent = [message for message in cuda.traffic if message.elements > 32]
    return sent


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_blocks_are_gathered_in_half_precision_and_reduced_in_fp32(tmp_path, precision, dtype):
    sent, _ = cuda.launch(2, traffic_of_a_step, tmp_path, shard=True, precision=precision)
    gathers = {(message.dtype, message.elements) for message in sent if "allgather" in message.operator}
    block, rest = 4 * 16 * 16 + 3 * 16 * 32, 2 * 64 * 16 + 5 * 16  # its matrices; the embeddings, head and all norms
    assert gathers == {(dtype, block), (torch.float32, rest)}
    assert {message.dtype for message in sent if "reduce_scatter" in message.operator} == {torch.float32}


@pytest.mark.parametrize(("shard", "operator", "count"), [(False, "allgather_", 3), (True, "alltoall_base_", 6)])
def test_muon_sends_each_stack_of_matrices_at_once(tmp_path, shard, operator, count):
    """Its 14 matrices have three shapes. Shards go out and come back."""
    sent, _ = cuda.launch(2, traffic_of_a_step, tmp_path, shard=shard, optimizer="muon")
    assert sum(message.operator == operator for message in sent) == count


def test_hybrid_sharding_reduces_across_the_groups_once_in_a_step(tmp_path):
    sent, *_ = cuda.launch(4, traffic_of_a_step, tmp_path, shard_group_size=2)
    assert {message.ranks for message in sent} == {2}
    counts = [sum(word in message.operator for message in sent) for word in ("reduce_scatter", "allreduce")]
    assert counts == [2 * 3, 3]  # two passes, over two blocks and the root


def deterministic_run(folder, **options):
    options |= {"steps": 3, "precision": "bf16", "optimizer": "muon", "deterministic": True}
    tk.Run(models.mixtral(), TRAIN, tk.CausalLM(), settings(folder, **options), valid=TRAIN[:5]).fit()


@pytest.mark.parametrize("shard", [False, True])
def test_two_deterministic_processes_have_the_bits_of_one(tmp_path, shard):
    """With experts, so that the whole batch's rows travel too."""
    cuda.launch(1, deterministic_run, tmp_path / "one")
    cuda.launch(2, deterministic_run, tmp_path / "two", shard=shard)
    plain.assert_same_run(tmp_path / "one", tmp_path / "two")


def heads_given_to_sdpa(folder):
    del varlen.varlen_attn
    run = tk.Run(DECODERS["grouped heads"](), RAGGED, tk.CausalLM(), settings(folder, steps=1, precision="fp16"))
    sdpa, heads = F.scaled_dot_product_attention, []
    F.scaled_dot_product_attention = lambda query, key, *args, **options: (
        heads.append((query.shape[1] == key.shape[1], options.get("enable_gqa"))) or sdpa(query, key, *args, **options)
    )
    run.step(next(iter(run)))
    return set(heads)


def test_without_the_flash_kernel_grouped_keys_are_repeated_for_the_memory_efficient_one(tmp_path):
    assert cuda.launch(1, heads_given_to_sdpa, tmp_path) == [{(True, None)}]


def heads_outside_training(folder, capability):
    """Whether sdpa got grouped keys, in an evaluation and a generation."""
    torch.backends.cuda.is_flash_attention_available = lambda: True
    torch.cuda.get_device_capability = lambda *_: capability
    sdpa, grouped = F.scaled_dot_product_attention, []
    model = DECODERS["grouped heads"]()
    run = tk.Run(model, RAGGED, tk.CausalLM(), settings(folder, steps=1, precision="fp16"), valid=RAGGED)
    F.scaled_dot_product_attention = lambda query, key, *args, **options: (
        grouped.append(query.shape[1] != key.shape[1]) or sdpa(query, key, *args, **options)
    )
    loss = run.evaluate()["eval_loss"]
    model.generate(torch.tensor([[5, 6, 7]]).cuda(), max_new_tokens=2)
    return set(grouped), loss


def test_evaluation_and_generation_repeat_grouped_keys_only_where_there_is_no_flash_kernel(tmp_path):
    expected = pytest.approx(plain.mean_loss(DECODERS["grouped heads"](), RAGGED).item(), rel=2**-11)
    assert cuda.launch(1, heads_outside_training, tmp_path / "t4", (7, 5)) == [({False}, expected)]
    assert cuda.launch(1, heads_outside_training, tmp_path / "a10", (8, 6)) == [({True}, expected)]


def products_of_experts(folder, precision):
    """The dtypes of their products, and the most casts of experts that were alive at one time."""
    multiply, dtypes, casts, most = F.grouped_mm, set(), weakref.WeakSet(), 0

    def watched(tokens, weight, **options):
        nonlocal most
        dtypes.add(str(weight.dtype))
        casts.add(weight.untyped_storage())
        most = max(most, len(casts))
        return multiply(tokens, weight, **options)

    run = tk.Run(models.mixtral(), TRAIN, tk.CausalLM(), settings(folder, steps=2, precision=precision))
    F.grouped_mm = watched
    run.step(next(iter(run)))
    return dtypes, most


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", "torch.bfloat16"), ("fp16", "torch.float16")])
def test_fp32_experts_compute_in_the_runs_precision_and_no_cast_of_them_is_kept(tmp_path, precision, dtype):
    assert cuda.launch(1, products_of_experts, tmp_path, precision) == [({dtype}, 1)]
