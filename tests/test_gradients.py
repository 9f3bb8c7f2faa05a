import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.data import DataLoader

import toolkit as tk
from tests.support import models, plain
from tests.support.processes import launch, outcomes
from tests.support.scaler import accelerator_with_scaler

LM = tk.CausalLM()
SHORT_AND_LONG = models.rows(2, lengths=[3, 21])


def reference(examples, model=None):
    model = model or models.llama()
    loss = plain.mean_loss(model, examples)
    loss.backward()
    return loss.item(), plain.gradients(model)


def loader_of(examples, batch_size, **options):
    return DataLoader(examples, batch_size, collate_fn=LM.collate, **options)


def window_gradients(examples, batch_size, accumulation, build=models.llama, **options):
    """(scores, gradients) of each window of one epoch, with the weights held still."""
    accelerator = tk.create_accelerator("fp32", **options)
    model, loader = accelerator.prepare(build(), loader_of(examples, batch_size))
    found = []
    for window in tk.windows(accelerator, loader, accumulation):
        found.append((tk.backward(accelerator, model, window, LM), plain.gradients(model)))
        model.zero_grad()
    return found


def assert_matches(found, examples):
    (scores, gradients), (loss, expected) = found, reference(examples)
    assert scores.loss == pytest.approx(loss, abs=1e-6)
    assert scores.examples == len(examples)
    torch.testing.assert_close(gradients, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("batch_size", "accumulation"), [(2, 1), (1, 2)])
def test_a_token_weighs_the_same_in_a_short_and_a_long_micro_batch(batch_size, accumulation):
    """L1."""
    (found,) = window_gradients(SHORT_AND_LONG, batch_size, accumulation)
    assert found[0].count == 22
    assert_matches(found, SHORT_AND_LONG)


def test_a_token_weighs_the_same_on_any_rank():
    """L2."""
    for (found,) in launch(2, window_gradients, SHORT_AND_LONG, 1, 1):
        assert_matches(found, SHORT_AND_LONG)


def test_accelerates_own_accumulation_setting_does_not_scale_the_gradient():
    (found,) = window_gradients(SHORT_AND_LONG, 1, 2, gradient_accumulation_steps=4)
    assert_matches(found, SHORT_AND_LONG)


@pytest.mark.parametrize(("batches", "accumulation", "steps"), [(5, 2, 3), (3, 4, 1)])
def test_short_last_window_has_full_weight(batches, accumulation, steps):
    """L3."""
    row = models.rows(1)
    found = window_gradients(row * batches, 1, accumulation)
    assert len(found) == steps
    for _, gradients in found:
        torch.testing.assert_close(gradients, reference(row)[1], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("processes", [2, 3])
def test_rows_that_even_out_the_ranks_have_no_weight(processes):
    examples = models.rows(2 * processes + 1)
    for first, last in launch(processes, window_gradients, examples, 2, 1):
        assert_matches(first, examples[:-1])
        assert_matches(last, examples[-1:])


def last_gradients_of_a_plain_loop(examples, batch_size, **configuration):
    from accelerate import DataLoaderConfiguration

    accelerator = tk.create_accelerator("fp32", dataloader_config=DataLoaderConfiguration(**configuration))
    model, loader = accelerator.prepare(models.llama(), loader_of(examples, batch_size))
    for batch in loader:
        model.zero_grad()
        scores = tk.backward(accelerator, model, [batch], LM)
    return scores, plain.gradients(model)


@pytest.mark.parametrize(
    ("batch_size", "configuration"), [(2, {}), (6, {"split_batches": True}), (2, {"dispatch_batches": True})]
)
def test_repeats_have_no_weight_in_a_loop_over_the_prepared_loader_itself(batch_size, configuration):
    examples = models.rows(9, lengths=[7] * 9)
    for found in launch(3, last_gradients_of_a_plain_loop, examples, batch_size, **configuration):
        assert_matches(found, examples[6:])


def masked(example):
    return example | {"labels": [-100] * len(example["input_ids"])}


def train_on_masked_rows(examples):
    accelerator = tk.create_accelerator("fp32")
    model = models.llama()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.1, weight_decay=0.1))
    found = []
    for window in tk.windows(accelerator, loader_of(examples, 1)):
        scores = tk.backward(accelerator, model, window, LM)
        found.append((scores, plain.gradients(model) if scores.count else None))
        optimizer.step()
        optimizer.zero_grad()
        found.append(plain.weights(model))
    return found


def test_a_batch_without_targets_adds_nothing_and_a_window_without_changes_nothing():
    """L6."""
    real, other = models.rows(2)
    for (half, gradients), before, (empty, _), after in launch(2, train_on_masked_rows, [real, *[masked(other)] * 3]):
        loss, expected = reference([real])
        assert half.loss == pytest.approx(loss, abs=1e-6)
        torch.testing.assert_close(gradients, expected, rtol=1e-5, atol=1e-6)
        assert empty.count == 0
        assert math.isnan(empty.loss)
        plain.assert_identical(after, before)


def test_a_window_without_targets_is_reported(capsys):
    train_on_masked_rows([masked(models.rows(1)[0])])
    assert "no targets" in capsys.readouterr().err


@pytest.mark.parametrize(("processes", "accumulation"), [(1, 1), (1, 2), (2, 1), (2, 2)])
def test_balancing_term_keeps_its_weight_in_any_layout(processes, accumulation):
    """L7."""
    batch, model = models.rows(2, lengths=[9, 9]), models.mixtral()
    ids = torch.tensor([row["input_ids"] for row in batch])
    output = model(ids, output_router_logits=True)
    (F.cross_entropy(output.logits[:, :-1].transpose(1, 2), ids[:, 1:]) + 0.5 * output.aux_loss).backward()

    copies = batch * processes * accumulation
    for ((scores, gradients),) in launch(processes, window_gradients, copies, 2, accumulation, models.mixtral):
        assert scores.terms["penalty"] == pytest.approx(0.5 * output.aux_loss.item())
        torch.testing.assert_close(gradients, plain.gradients(model), rtol=1e-5, atol=1e-6)


def warm_up_then_decay(step):
    return (step + 1) / 2 if step < 2 else (10 - step) / 8


def learning_rates(through_update):
    accelerator = tk.create_accelerator("fp32")
    model = models.llama()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up_then_decay)
    loader = loader_of(models.rows(20), 2 // accelerator.num_processes)
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
    rates = []
    for window in tk.windows(accelerator, loader):
        rates.append(optimizer.param_groups[0]["lr"])
        scores = tk.backward(accelerator, model, window, LM)
        if through_update:
            tk.update(accelerator, optimizer, scores, scheduler=scheduler)
        else:
            optimizer.step()
            scheduler.step()
    return rates


@pytest.mark.parametrize("through_update", [False, True])
@pytest.mark.parametrize("processes", [1, 2])
def test_a_prepared_scheduler_advances_once_per_update(processes, through_update):
    """L10."""
    for rates in launch(processes, learning_rates, through_update):
        assert rates == [0.01 * warm_up_then_decay(step) for step in range(10)]


def train_with_nan_on_one_rank():
    accelerator = tk.create_accelerator("fp32")
    model = models.llama()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.01))
    found = []

    def loss_fn(model, batch):
        loss = LM(model, batch)
        return loss._replace(sums=loss.sums * (math.nan if (len(found), accelerator.process_index) == (2, 1) else 1))

    for window in tk.windows(accelerator, loader_of(models.rows(8), 1)):
        scores = tk.backward(accelerator, model, window, loss_fn)
        found.append((tk.update(accelerator, optimizer, scores).skipped, scores.loss, plain.weights(model)))
    return found


def test_a_nan_on_one_rank_is_skipped_on_all_and_not_hidden():
    """L11."""
    ranks = launch(2, train_with_nan_on_one_rank)
    for steps in ranks:
        skipped, losses, weights = zip(*steps, strict=True)
        assert skipped == (None, None, "non-finite", None)
        assert [math.isnan(loss) for loss in losses] == [False, False, True, False]
        plain.assert_identical(weights[2], weights[1])
        assert not torch.equal(weights[3]["lm_head.weight"], weights[2]["lm_head.weight"])
        plain.assert_identical(weights[3], ranks[0][3][2])


def count_syncs():
    accelerator = tk.create_accelerator("fp32")
    model, syncs = accelerator.prepare(models.llama()), []
    model.register_comm_hook(None, lambda _, bucket: syncs.append(bucket.is_last()) or allreduce_hook(None, bucket))
    for window in tk.windows(accelerator, loader_of(models.rows(16), 1), accumulation=4):
        tk.backward(accelerator, model, window, LM)
    return sum(syncs)


def test_gradients_are_synchronised_once_per_window():
    assert launch(2, count_syncs) == [2, 2]


class HostReads(torch.utils._python_dispatch.TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)
        return function(*args, **kwargs or {})


def squared_error(model, batch):
    return (model(batch[0])[:, 0] - batch[1]).square()


def test_more_micro_batches_add_no_reads_from_the_device():
    accelerator, model, reads = tk.create_accelerator("fp32"), nn.Linear(3, 1), []
    for micro_batches in (1, 8):
        with HostReads() as mode:
            tk.backward(accelerator, model, [(torch.ones(2, 3), torch.ones(2))] * micro_batches, squared_error)
            model.bias.item()
        reads.append(mode.count)
    assert reads[0] == reads[1] > 0


def bypass_the_wrapper(how):
    accelerator = tk.create_accelerator("fp32")
    model = accelerator.prepare(inner := models.llama())
    window = [LM.collate(models.rows(1, seed=accelerator.process_index))]
    if how == "passes the inner model":
        tk.backward(accelerator, inner, window, LM)
    else:
        tk.backward(accelerator, model, window, lambda _, batch: LM(inner, batch))


@pytest.mark.parametrize(
    ("how", "message"), [("passes the inner model", "its own model"), ("calls the inner model", "did not call")]
)
def test_a_forward_pass_around_ddp_is_refused(how, message):
    """H4."""
    for failure in outcomes(2, bypass_the_wrapper, how):
        assert failure.kind == "ToolkitError"
        assert message in failure.message


@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_changes_nothing_and_is_told(fused):
    """P2."""
    accelerator, model = accelerator_with_scaler(), models.llama()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.01, fused=fused))
    window = [LM.collate(SHORT_AND_LONG)]
    assert tk.update(accelerator, optimizer, tk.backward(accelerator, model, window, LM)).skipped is None
    before = plain.weights(model), [{k: v.clone() for k, v in state.items()} for state in optimizer.state.values()]

    scores = tk.backward(accelerator, model, window, LM)
    model.lm_head.weight.grad[0, 0] = math.inf
    assert tk.update(accelerator, optimizer, scores).skipped == "overflow"
    plain.assert_identical((plain.weights(model), list(optimizer.state.values())), before)
    assert accelerator.scaler.get_scale() == 512
    assert tk.update(accelerator, optimizer, tk.backward(accelerator, model, window, LM)).skipped is None


def clipped_update(scaled):
    accelerator, model = accelerator_with_scaler() if scaled else tk.create_accelerator("fp32"), models.llama()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.5))
    (window,) = tk.windows(accelerator, loader_of(models.rows(3), 1), accumulation=3)
    update = tk.update(accelerator, optimizer, tk.backward(accelerator, model, window, LM), max_grad_norm=1.0)
    return update.grad_norm, plain.weights(model)


@pytest.mark.parametrize(("processes", "scaled"), [(1, False), (1, True), (2, True)])
def test_clipping_sees_the_whole_unscaled_gradient(processes, scaled):
    """P3."""
    model = models.llama()
    plain.mean_loss(model, models.rows(3)).backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
    torch.optim.SGD(model.parameters(), 0.5).step()
    assert norm > 1
    for grad_norm, weights in launch(processes, clipped_update, scaled):
        assert grad_norm == pytest.approx(norm, rel=1e-5)
        torch.testing.assert_close(weights, plain.weights(model), rtol=0, atol=1e-6)


def test_two_calls_add_their_gradients():
    accelerator, model, (first, second) = tk.create_accelerator("fp32"), models.llama(), SHORT_AND_LONG
    for row in (first, second):
        tk.backward(accelerator, model, [LM.collate([row])], LM)
    expected = {name: value + reference([second])[1][name] for name, value in reference([first])[1].items()}
    torch.testing.assert_close(plain.gradients(model), expected, rtol=1e-5, atol=1e-6)


def test_a_failed_window_leaves_no_undivided_gradient():
    accelerator, model = tk.create_accelerator("fp32"), models.llama()
    with pytest.raises(KeyError):
        tk.backward(accelerator, model, [LM.collate(SHORT_AND_LONG), {}], LM)
    assert all(weight.grad is None for weight in model.parameters())


def test_sparse_gradients_are_divided_and_clipped():
    accelerator, table = tk.create_accelerator("fp32"), nn.Embedding(4, 1, sparse=True)
    before, optimizer = table.weight.detach().clone(), torch.optim.SGD(table.parameters(), 1.0)
    scores = tk.backward(accelerator, table, [torch.tensor([0, 0, 0]), torch.tensor([2])], lambda m, ids: m(ids)[:, 0])
    norm = math.hypot(0.75, 0.25)
    assert tk.update(accelerator, optimizer, scores, max_grad_norm=norm / 2).grad_norm == pytest.approx(norm)
    torch.testing.assert_close(before - table.weight, torch.tensor([[0.375], [0], [0.125], [0]]))


@pytest.mark.parametrize(
    ("window", "loss_fn", "message"),
    [
        ({"x": torch.ones(1, 3)}, squared_error, r"pass \[batch\]"),
        ([(torch.ones(1, 3), torch.ones(1))], lambda m, b: squared_error(m, b).detach(), "no trainable weight"),
    ],
)
def test_misuse_is_named(window, loss_fn, message):
    with pytest.raises(tk.ToolkitError, match=message):
        tk.backward(tk.create_accelerator("fp32"), nn.Linear(3, 1), window, loss_fn)


def loose_gradients():
    """Rank r has the example r + 1. `rare` and `table` meet only the second, and `never` neither."""
    accelerator = tk.create_accelerator("fp32")
    rank, table = accelerator.process_index, nn.Embedding(2, 1, sparse=True)
    always, rare, never = (nn.Parameter(torch.tensor(3.0 + rank)) for _ in range(3))
    model, _ = accelerator.prepare(nn.Linear(1, 1), torch.optim.SGD([always, rare, never, table.weight], 0.1))

    def loss_fn(model, x):
        return (model(x) + always**2 * x + (rare * x + table(torch.tensor(1)) if rank else 0))[:, 0]

    tk.backward(accelerator, model, [torch.tensor([[rank + 1.0]])], loss_fn)
    assert table.weight.grad.is_sparse
    return always.grad.item(), rare.grad.item(), never.grad, table.weight.grad.to_dense().tolist()


def test_weights_outside_ddp_start_equal_and_get_the_global_gradient():
    assert launch(2, loose_gradients) == [(2 * 3 * 1.5, 1.0, None, [[0], [0.5]])] * 2


def test_a_second_optimizer_gets_its_true_gradient_when_the_first_update_changes_the_scale():
    accelerator, model = accelerator_with_scaler(growth_interval=1), nn.Linear(1, 1)
    model, *optimizers = accelerator.prepare(model, *(torch.optim.SGD([weight], 0.1) for weight in model.parameters()))
    scores = tk.backward(accelerator, model, [torch.tensor([[3.0]])], lambda model, x: model(x)[:, 0])
    assert [tk.update(accelerator, optimizer, scores).grad_norm for optimizer in optimizers] == [3, 1]
