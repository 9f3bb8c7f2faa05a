"""The promise in `distill.py`, `grpo.py` and `images.py`, and with weights or moments in few bits."""

import pytest

from tests.support import plain, tasks
from tests.support.processes import launch

REUSED = {"updates_per_rollout": 2, "beta": 0.1}
QLORA = {"quantize": "nf4", "lora_rank": 2}
CASES = {
    "distill": ("distill", {}),
    "distill-qlora": ("distill", QLORA),
    "grpo": ("grpo", REUSED),
    "grpo-qlora": ("grpo", REUSED | QLORA),
    "images": ("images", {}),
    "finetune-qlora": ("finetune", QLORA | {"optimizer": "adamw8bit"}),
    "preference-qlora": ("preference", QLORA),
}


def workplace(case, folder):
    name, changes = CASES[case]
    values = tasks.workplace(name, folder) | changes
    if "quantize" in changes:  # whose blocks are of 64 weights
        tasks.save_model(
            name, folder / "base", tasks.writer(hidden_size=64, intermediate_size=64, initializer_range=0.05)
        )
    return name, values


def weights(folder):
    (file,) = (folder / "model").glob("*.safetensors")
    return file.read_bytes()


@pytest.mark.parametrize("case", [pytest.param(case, marks=[pytest.mark.slow] * ("-qlora" in case)) for case in CASES])
def test_a_resumed_run_is_bit_identical(case, tmp_path):
    """Step 3 is in the middle of a rollout."""
    name, values = workplace(case, tmp_path)
    expected = tasks.run(name, values, output_dir=tmp_path / "unbroken")
    assert tasks.run(name, values, stop_after=3) == {}
    assert tasks.run(name, values, cache_dir=tmp_path / "another cache") == expected
    assert plain.logged(tmp_path / "run") == plain.logged(tmp_path / "unbroken")
    assert weights(tmp_path / "run") == weights(tmp_path / "unbroken")


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in CASES if case != "finetune-qlora"])
def test_process_count_and_micro_batch_size_do_not_change_the_run(case, tmp_path):
    name, values = workplace(case, tmp_path)
    expected = tasks.run(name, values, micro_batch_size=5, output_dir=tmp_path / "one")
    if "qlora" in case:  # Quantised weights are not sharded.
        found, _ = launch(2, tasks.run, name, values, micro_batch_size=1)
    else:
        launch(2, tasks.run, name, values, micro_batch_size=1, stop_after=3)
        found, *_ = launch(3, tasks.run, name, values, shard=True)
    assert found["eval_loss"] == pytest.approx(expected["eval_loss"], abs=1e-5)
    assert plain.logged(tmp_path / "run") == pytest.approx(plain.logged(tmp_path / "one"), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["distill", "grpo", "images", "finetune-qlora"])
def test_deterministic_runs_have_the_same_bits(case, tmp_path):
    name, values = workplace(case, tmp_path)
    tasks.run(name, values, deterministic=True, output_dir=tmp_path / "one")
    launch(3, tasks.run, name, values, deterministic=True)
    assert weights(tmp_path / "run") == weights(tmp_path / "one")
