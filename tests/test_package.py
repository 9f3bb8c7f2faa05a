"""The package as it is installed, and the names that it promises to keep."""

import ast
import configparser
import json
import os
import re
import shutil
import site
import subprocess
import sys
import venv
from importlib import metadata

import pytest

from tests.support.processes import ROOT
from tests.support.text import prose

HEAVY = {"torch", "transformers", "accelerate", "datasets", "evaluate", "numpy", "pandas"}
SMALL = ["--data", "text.txt", "--max-length", "16", "--vocab-size", "280", "--batch-size", "5"]


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_importing_loads_no_heavy_library_until_a_name_needs_it():
    show = "print(*sys.modules)"
    code = f"import sys, toolkit as tk; tk.Settings(), tk.launch, tk.history; {show}; tk.Loss; {show}"
    before, after = (set(line.split()) for line in run(sys.executable, "-c", code, cwd=ROOT).splitlines())
    assert not before & HEAVY
    assert "torch" in after


def test_every_library_that_is_imported_is_required():
    (config := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    required = {
        re.match(r"[\w-]+", line)[0].replace("-", "_") for line in config["options"]["install_requires"].split()
    }
    imported = set()
    for path in [*(ROOT / "toolkit").rglob("*.py"), *(ROOT / "recipes").glob("*.py")]:
        for node in ast.walk(ast.parse(path.read_bytes())):
            imported |= {alias.name for alias in node.names} if isinstance(node, ast.Import) else set()
            imported |= {node.module} if isinstance(node, ast.ImportFrom) else set()
    libraries = {name.split(".")[0] for name in imported} - {*sys.stdlib_module_names, "toolkit", "IPython"}
    libraries -= {
        "kernels",
        "mlflow",
        "bitsandbytes",
        "PIL",
        "jiwer",
        "soundfile",
    }  # imported only where they are asked for
    sources = metadata.packages_distributions()
    assert {sources[name][0].lower().replace("-", "_") for name in libraries} <= required


@pytest.mark.installed
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_trains_copies_and_checks_from_a_new_environment(source, tmp_path):
    """The environment borrows this one's libraries, but not its toolkit, which a .pth file of its own provides."""
    project, work, scripts = tmp_path / "project", tmp_path / "work", tmp_path / "env/bin"
    shutil.copytree(ROOT, project, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__"))
    venv.create(tmp_path / "env")
    (next(tmp_path.glob("env/lib/*/site-packages")) / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    pip, offline = [scripts / "python", "-m", "pip"], ["--no-deps", "--no-build-isolation", "--no-index"]
    if source == "wheel":
        run(*pip, "wheel", *offline, "--wheel-dir", tmp_path, project, cwd=tmp_path)
        (address,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
        for words in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "All"]):
            run(*git, *words, cwd=project)
        address = f"git+{project.as_uri()}"
    run(*pip, "install", *offline, "--ignore-installed", address, cwd=tmp_path)
    shutil.rmtree(project)

    work.mkdir()
    (installed,) = tmp_path.glob("env/lib/*/site-packages/toolkit")
    assert str(installed) in run(scripts / "python", "-c", "import toolkit; print(toolkit.__file__)", cwd=work)
    shipped = [path.relative_to(ROOT / "toolkit") for path in (ROOT / "toolkit").rglob("*.*") if path.suffix != ".pyc"]
    assert [path for path in shipped if not (installed / path).exists()] == []
    assert (installed / "py.typed").exists()

    (work / "text.txt").write_text(prose(2000), encoding="utf-8")
    launch = [scripts / "python", "-m", "accelerate.commands.accelerate_cli", "launch"]
    run(*launch, "-m", "toolkit.recipes.pretrain", *SMALL, "--steps", 2, cwd=work)
    assert json.loads((work / "runs/pretrain/results.json").read_text())["steps_trained"] == 2
    assert (work / "runs/pretrain/report.html").exists()
    run(scripts / "toolkit", "copy", "pretrain", "mine.py", cwd=work)
    if source == "wheel":  # The check starts Python a dozen times, and both sources install the same files.
        shown = run(scripts / "toolkit", "check", "mine.py", *SMALL, cwd=work)
        assert (shown.count("agrees"), shown.count("skipped")) == (6, 0)
