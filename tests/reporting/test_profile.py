import json

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.support import models, plain, runs
from toolkit.models.flops import Flops


@pytest.mark.slow
def test_a_profile_covers_a_few_steps_and_changes_no_result(tmp_path, capsys):
    for name in ("plain", "profiled"):
        runs.train(tmp_path / name, dropout=0.2, steps=6, profile=name == "profiled")
    folder = tmp_path / "profiled"
    plain.assert_same_run(tmp_path / "plain", folder)
    split = (folder / "profile.txt").read_text()
    assert split in capsys.readouterr().out
    assert "aten::" in split
    events = json.loads((folder / "profile.trace.json").read_text())["traceEvents"]
    assert sum(event["name"].startswith("ProfilerStep") for event in events) == 3
    assert list(plain.logged(folder, "mfu")) == list(range(1, 7))
    runs.train(folder, steps=1, overwrite=True)
    assert not list(folder.glob("profile*"))


@pytest.mark.parametrize("tied", [False, True])
def test_flops_are_those_that_pytorch_counts(tied):
    model, ids = models.llama(tie_word_embeddings=tied, attn_implementation="eager"), torch.randint(64, (3, 20))
    model.model.layers[1].mlp.requires_grad_(False)
    with FlopCounterMode(display=False) as counter:
        model(ids, labels=ids).loss.backward()
    assert Flops.of(model, 20)(60, 60) == pytest.approx(counter.get_total_flops(), abs=200)  # the rotary angles
