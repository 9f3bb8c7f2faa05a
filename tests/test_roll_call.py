import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import toolkit as tk
from tests.support.processes import launch, outcomes


def loss_fn(model, batch):
    return model(batch)[:, 0]


def loop(folder, call, shared):
    accelerator, loader = tk.create_accelerator("fp32"), DataLoader(torch.ones(6, 1))
    model = accelerator.prepare(nn.Linear(1, 1))
    progress, found = tk.resume(accelerator, folder), []
    for window in progress.windows(loader):
        tk.backward(accelerator, model, window, loss_fn)
        wanted = accelerator.is_main_process and progress.step == 2
        if shared and wanted:
            accelerator.set_trigger()
        if accelerator.check_trigger() if shared else wanted:
            found.append(
                tk.evaluate(accelerator, model, loader, loss_fn).examples if call == "evaluate" else progress.save()
            )
    return found


@pytest.mark.parametrize("call", ["evaluate", "progress.save"])
def test_a_helper_called_on_one_rank_is_an_error_on_all_and_no_deadlock(tmp_path, call):
    """H2."""
    for failure in outcomes(2, loop, tmp_path, call, shared=False):
        assert failure.kind == "ToolkitError"
        assert f"process 1 reached backward while process 0 reached {call}" in failure.message


def test_the_way_out_that_the_error_names_works(tmp_path):
    """H2."""
    assert launch(2, loop, tmp_path, "evaluate", shared=True) == [[6], [6]]
