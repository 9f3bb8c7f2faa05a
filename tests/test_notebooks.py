"""The notebooks, and what the toolkit does in one, in real kernels."""

import os
import re
import textwrap

import nbclient
import nbformat
import pytest
from jupyter_client.manager import start_new_kernel

from tests.support import plain, runs, tasks
from tests.support.processes import ROOT

pytestmark = pytest.mark.slow


def execute(name, folder, check, changes=()):
    """Runs the notebook with `changes` to its code, and then the cell `check`. Returns its outputs."""
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)
    for old, new in changes:
        (cell,) = [cell for cell in notebook.cells if old in cell.source and cell.cell_type == "code"]
        cell.source = cell.source.replace(old, new)
    notebook.cells.append(nbformat.v4.new_code_cell(textwrap.dedent(check)))
    nbclient.NotebookClient(notebook, timeout=900, resources={"metadata": {"path": str(folder)}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert not [output.text for output in outputs if "Warning" in output.get("text", "")]
    return outputs


def test_pretrain_on_a_small_corpus(tmp_path):
    (tmp_path / "manual.txt").write_bytes((ROOT / "README.md").read_bytes())
    small = "steps=4, eval_every=2, max_length=96, batch_size=2, data='manual.txt'"
    check = "assert list(history['eval_loss'].dropna().index) == [2, 4]"
    execute("pretrain", tmp_path, check, [("steps=150, eval_every=50", small)])


@pytest.mark.parametrize("model", ["tiny", pytest.param("default", marks=pytest.mark.hub)])
def test_lora(model, tmp_path):
    base = str(tasks.save_model("finetune", tmp_path / "base"))
    tiny = [("lora_rank=8", f"lora_rank=8, as_chat=True, max_new_tokens=8, model={base!r}")]
    check = """
        assert re.fullmatch(r"\\d{4}-\\d\\d-\\d\\d<.*end.*>", "".join(table["token"]))
        assert answers["prediction"].map(type).tolist() == [str, str]
        assert table["after"].prod() > table["before"].prod()
    """
    outputs = execute("lora", tmp_path, "import re\n" + textwrap.dedent(check), tiny if model == "tiny" else [])
    assert any(re.search(r"⟦\d{4}-", output.get("text", "")) for output in outputs)


def test_own_loop(tmp_path):
    """N2: the same kernel trains in fp32 and in bf16."""
    check = """
        assert one.examples == two.examples == 297
        assert one.terms["accuracy"] > 0.85 and abs(one.loss - two.loss) < 1e-4
        assert 0 < abs(fit("runs/digits/bf16", "bf16").loss - one.loss) < 0.1
    """
    execute("own_loop", tmp_path, check)


def test_diffusion(tmp_path):
    check = """
        from sklearn.neighbors import KNeighborsClassifier

        assert len(resumed) == STEPS and difference < 1e-5
        assert KNeighborsClassifier().fit(images, digits).score(samples, torch.arange(10).repeat(4)) >= 0.9
    """
    outputs = execute("diffusion", tmp_path, check)
    assert any("step-125" in output.get("text", "") for output in outputs)
    assert sum("image/svg+xml" in output.get("data", {}) for output in outputs) == 2


def test_naive_and_right(tmp_path):
    check = """
        assert len(answers) == 3
        assert (answers["toolkit"] - answers["reference"]).abs().max() < 1e-5
        assert (answers["naive"] - answers["reference"]).abs().min() > 0.05
    """
    execute("naive_and_right", tmp_path, check)


@pytest.fixture
def cell(tmp_path):
    """Runs code in one kernel, and returns its messages. It interrupts the cell when that prints "now"."""
    manager, client = start_new_kernel(cwd=str(tmp_path), env=os.environ | {"PYTHONPATH": str(ROOT)})

    def run(code):
        messages = []

        def hear(message):
            messages.append({"type": message["msg_type"], **message["content"]})
            if "now" in message["content"].get("text", "").split():
                manager.interrupt_kernel()

        client.execute_interactive(textwrap.dedent(code), output_hook=hear, timeout=300)
        return messages

    yield run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def errors(messages):
    return [(message["ename"], "\n".join(message["traceback"])) for message in messages if message["type"] == "error"]


def panels(messages):
    shown = [message for message in messages if "<progress" in message.get("data", {}).get("text/html", "")]
    assert [message["type"] for message in shown] == ["display_data"] + ["update_display_data"] * (len(shown) - 1)
    return [message["data"]["text/html"] for message in shown]


def test_an_interrupted_cell_goes_on_in_the_kernel_and_on_launched_processes(cell, tmp_path):
    """N1: the kernel has trained before it launches, and launches twice."""
    setup = """
        import time
        import toolkit as tk
        from tests.support import models, runs

        def new_run(folder):
            settings = runs.settings(folder, steps=8, eval_every=2)
            return tk.Run(models.llama(0.2), runs.TRAIN, tk.CausalLM(), settings, valid=runs.VALID)

        def loop(run):
            for batch in run:
                run.step(batch)
                if run.every(2):
                    run.evaluate()
                if run.steps_done == 3 and run.accelerator.is_main_process:
                    print("now", flush=True)
                    while not run._preemption.signalled:
                        time.sleep(0.01)
            return run.results

        kept = new_run("kept")
    """
    assert not errors(cell(setup))
    runs.train(tmp_path / "unbroken", dropout=0.2, steps=8, eval_every=2)
    cells = {"kept": "loop(kept)", "made": "loop(new_run('made'))"}
    cells["launched"] = "results = tk.launch(lambda: loop(new_run('launched')), processes=2)"
    for folder, code in cells.items():
        first = cell(code)
        assert errors(first) == [("KeyboardInterrupt", "Interrupted.")]
        assert list(plain.logged(tmp_path / folder)) == [1, 2, 3]
        second = cell(code)
        assert not errors(second)
        assert 'value="3" max="8"' in panels(first)[-1]
        assert 'value="8" max="8"' in panels(second)[-1]
        loss, eval_loss = re.findall(r'points="(.*?)"', panels(second)[-1])
        assert (len(loss.split()), len(eval_loss.split())) == (8, 4)
        plain.assert_same_run(tmp_path / "unbroken", tmp_path / folder, 1e-5 * (folder == "launched"))
    assert not errors(cell("assert results['steps_trained'] == 8"))

    ((name, trace),) = errors(cell("def broken():\n    return 1 / len([])\ntk.launch(broken, processes=2)"))
    assert name == "ZeroDivisionError"
    assert re.search(r"On process \d:.*in broken\n +return 1 / len\(\[\]\)", trace, re.S)
