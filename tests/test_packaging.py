"""The package installs from a wheel and from a git URL, tables included, and runs outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PIP_INSTALL = (sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index")

#: Runs the installed copy alone: with -S, no editable install of the checkout can stand in for it.
LAUNCHER = """
import sys
sys.path[:0] = sys.argv.pop(1).split("\\n")
from importlib.metadata import distribution
import mlpfuse
from mlpfuse.cost.store import shipped_folder
assert mlpfuse.__file__.startswith(sys.path[0]) and str(shipped_folder()).startswith(sys.path[0])
entries = {entry.group: entry.load() for entry in distribution("mlpfuse").entry_points}
assert callable(entries["torch_dynamo_backends"])
entries["console_scripts"]()
"""

MODEL = """
from torch import nn
def build():
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3))
"""


def run(*command, cwd):
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("GIT_", "PYTHONPATH"))
    }
    done = subprocess.run([*map(str, command)], cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def from_wheel(source):
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source)  # Builds the wheel from the sdist.
    return next(source.glob("dist/*.whl"))


def from_git(source):
    if not shutil.which("git"):
        pytest.skip("needs git")
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    run("git", *identity, "commit", "--message", "snapshot", cwd=source)
    return f"git+{source.as_uri()}"


def files_in(folder, *patterns):
    return {path.relative_to(folder) for pattern in patterns for path in folder.rglob(pattern)}


@pytest.mark.parametrize("requirement", [from_wheel, from_git])
def test_an_install_is_whole_and_runs_elsewhere(tmp_path, requirement):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in ("mlpfuse", "profiles"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / file, source)
    run(*PIP_INSTALL, "--target", site, requirement(source), cwd=tmp_path)
    shutil.rmtree(source)

    assert files_in(ROOT / "mlpfuse", "*.py", "*.cu", "*.cuh", "py.typed") <= files_in(site / "mlpfuse", "*")
    assert files_in(ROOT / "profiles", "*.json") == files_in(site / "mlpfuse" / "profiles", "*.json")

    (tmp_path / "model.py").write_text(MODEL)
    path = "\n".join([str(site), *(entry for entry in sys.path if entry and Path(entry) != ROOT)])
    arguments = (
        "explain",
        "model:build",
        "--input",
        "1048576x32",
        "--dtype",
        "fp16",
        "--gpu",
        "h100",
        "--json",
    )
    (chain,) = json.loads(run(sys.executable, "-S", "-c", LAUNCHER, path, *arguments, cwd=tmp_path))["chains"]
    assert chain["backend"] in ("triton", "cuda") and chain["speedup"] > 1


def test_no_modules_import_each_other_in_a_circle():
    """The contracts in pyproject.toml miss a circle through a package's own ``__init__``."""
    graph = pytest.importorskip("grimp").build_graph("mlpfuse", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert set(TopologicalSorter(imports).static_order()) == graph.modules
