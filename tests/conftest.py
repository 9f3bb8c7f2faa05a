import gc
import os
from contextlib import suppress
from pathlib import Path

import huggingface_hub.constants
import pytest
import torch
from accelerate.state import AcceleratorState, GradientState

from toolkit.base.console import note_once

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
pytest.register_assert_rewrite("tests.support")


def pytest_configure():
    """Ask Linux not to let a thread of the tests' processes interrupt another as it wakes.

    With more processes than cores, gloo's network thread would interrupt the thread that holds its lock, and spin.
    """
    with suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector from walking the libraries' objects, during their import and after it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True)
def isolated(request, tmp_path_factory):
    """Each test starts with no Accelerator, an empty folder and cache and, unless it is marked, no Hub and no GPU."""
    environment = dict(os.environ)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("cwd"))  # so that no test finds a run in the checkout
        if not request.node.get_closest_marker("hub"):
            os.environ["HF_HUB_OFFLINE"] = "1"
            os.environ["HF_HOME"] = str(tmp_path_factory.mktemp("hf_home"))
            patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        if not request.node.get_closest_marker("gpu"):
            os.environ["ACCELERATE_USE_CPU"] = "true"
        elif not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
        os.environ["OMP_NUM_THREADS"] = "1"  # tiny models gain nothing from more
        torch.set_num_threads(1)
        yield
    os.environ.clear()
    os.environ.update(environment)
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    note_once.cache_clear()


@pytest.fixture
def real_data():
    if "TOOLKIT_DATA" not in os.environ:
        pytest.fail("Set TOOLKIT_DATA to the folder of public data; docs/contributing.md says what it holds.")
    return Path(os.environ["TOOLKIT_DATA"])


@pytest.fixture
def quick_processes(monkeypatch):
    """For `tk.launch` and `toolkit check`. The notebooks' and the installed package's tests start fresh ones."""
    from tests.support.forked import Forked

    monkeypatch.setattr("toolkit.distributed.processes.start", Forked)
