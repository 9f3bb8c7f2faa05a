import json
import os
import subprocess
import sys

import pytest
import torch
from accelerate import Accelerator, debug_launcher

import toolkit as tk
from tests.support.processes import accelerate_launch, launch
from toolkit.distributed import launcher

REPORT = """
import json, pathlib, sys, torch, toolkit as tk
accelerator = tk.create_accelerator()
found = [accelerator.reduce(torch.ones(())).item(), torch.get_num_threads(), accelerator.mixed_precision]
pathlib.Path(sys.argv[1], str(accelerator.process_index)).write_text(json.dumps(found))
"""


def launched(folder, **options):
    (folder / "report.py").write_text(REPORT)
    finished = accelerate_launch(folder / "report.py", folder, **options)
    assert finished.returncode == 0, finished.stderr
    return [json.loads(path.read_text()) for path in sorted(folder.glob("[0-9]"))], finished.stderr


@pytest.mark.slow
def test_launched_cpu_processes_form_a_group_and_share_the_cores(tmp_path):
    ranks, _ = launched(tmp_path, processes=2, flags=["--mixed_precision", "bf16"])
    assert ranks == [[2, max(1, launcher.usable_cores() // 2), "bf16"]] * 2


@pytest.mark.slow
def test_a_lone_process_takes_all_cores_and_says_when_more_were_asked_for(tmp_path):
    ranks, stderr = launched(tmp_path, flags=["--cpu", "--num_processes", "2"])
    assert [rank[:2] for rank in ranks] == [[1, launcher.usable_cores()]]
    assert "asked for 2 processes but started one" in stderr


def write_rank(folder):
    accelerator = tk.create_accelerator("fp32")
    (folder / f"{accelerator.process_index}-{accelerator.is_main_process}").touch()
    accelerator.wait_for_everyone()  # a rank that ended at once could cut the other off as it connects


def under_debug_launcher(folder):
    debug_launcher(write_rank, (folder,))


def test_debug_launchers_processes_get_their_own_ranks(tmp_path):
    launch(1, under_debug_launcher, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0-True", "1-False"]


def test_it_is_a_plain_accelerator_and_threads_overrides():
    assert type(tk.create_accelerator(threads=3)) is Accelerator
    assert torch.get_num_threads() == 3


@pytest.mark.parametrize(("quota", "cores"), [("max 100000", 16), ("250000 100000", 3), ("50000 100000", 1)])
def test_a_containers_quota_limits_the_cores(quota, cores, tmp_path, monkeypatch):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(launcher, "CGROUP", tmp_path)
    monkeypatch.setattr(launcher.psutil, "cpu_count", lambda logical: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(32), raising=False)
    assert launcher.usable_cores() == cores


@pytest.mark.parametrize(("variable", "name"), [("DEEPSPEED", "DeepSpeed"), ("MEGATRON_LM", "Megatron")])
def test_an_unsupported_engine_is_refused(variable, name):
    os.environ[f"ACCELERATE_USE_{variable}"] = "true"
    with pytest.raises(tk.ToolkitError, match=name):
        tk.create_accelerator()


def test_importing_the_package_loads_no_heavy_library_and_every_public_name_exists():
    code = "import sys, toolkit; sys.exit('torch' in sys.modules or 'transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
    assert all(getattr(tk, name) is not None for name in tk.__all__)
