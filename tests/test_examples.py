"""The examples, notebooks, docs and benchmarks run. Most of this is marked slow: `pytest -m slow`."""

import re
import runpy
import subprocess
import sys

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient
from numpy.testing import assert_allclose

import ppl
from tests.helpers import ROOT

SCRIPTS = sorted((ROOT / "examples").glob("*.py"))
PAGES = [
    page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))] if "```python" in page.read_text()
]


def named(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


@named([script for script in SCRIPTS if script.stem not in ("change_point", "occupancy", "air_passengers")])
@pytest.mark.long
def test_every_backend_agrees_on_every_example(path):
    for model in (value for value in runpy.run_path(str(path)).values() if isinstance(value, ppl.Model)):
        density = model.log_density()
        x = np.random.default_rng(0).uniform(-1, 1, density.dim)
        value, gradient = ppl.ad.gradient(density, x, "reverse")
        assert ppl.ad.check_gradient(model)
        for backend in (ppl.ad.Reverse(compiled=False), ppl.ad.Forward(), ppl.ad.Forward(3)):
            if path.stem == "ode" and isinstance(backend, ppl.ad.Forward):
                with pytest.raises(ppl.ModelError, match="only a reverse-mode rule"):
                    ppl.ad.gradient(density, x, backend)
                continue
            assert_allclose(np.append(*ppl.ad.gradient(density, x, backend)), [value, *gradient], rtol=1e-8, atol=1e-8)


def test_the_first_example_prints_a_summary_and_saves_a_plot(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples" / "eight_schools.py"), run_name="__main__")
    assert "theta[H]" in capsys.readouterr().out
    assert (tmp_path / "eight_schools.png").stat().st_size > 10_000


@named([script for script in SCRIPTS if script.stem != "eight_schools"])
@pytest.mark.long
def test_scripts_converge(path, capsys, recwarn, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(path), run_name="__main__")
    assert "r_hat" in capsys.readouterr().out
    said = "\n".join(str(warning.message) for warning in recwarn)
    assert not re.search("R-hat|ESS", said)
    # A stray divergence comes and goes with the processor's rounding.
    for diverged, draws in re.findall(r"(\d+) of (\d+) draws ended in a divergence", said):
        assert int(diverged) <= int(draws) / 1000


@named(sorted((ROOT / "examples").glob("*.ipynb")))
@pytest.mark.long
def test_notebooks_run_with_plots_and_progress(path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND")
    notebook = NotebookClient(nbformat.read(path, 4), timeout=300, resources={"metadata": {"path": ROOT}}).execute()
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in data for data in shown)
    assert any("divergences" in data.get("text/html", "") and "done" in data["text/html"] for data in shown)


@pytest.mark.slow
@named(PAGES)
def test_the_code_in_the_docs_runs(path, tmp_path, monkeypatch):
    """A page's blocks run in order and share their names."""
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "docs"}
    for block in re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL):
        exec(compile(block, path.name, "exec"), names)
    assert "ppl" in names


def test_no_block_of_the_docs_is_left_out_of_that():
    """Blocks of `sh` are commands. The reference's blocks of `text` are signatures, which `test_interface` checks."""
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        allowed = {"text"} if page.name == "api.md" else {"python", "sh"}
        assert set(re.findall(r"```(.*)\n", page.read_text())[::2]) <= allowed, page.name


@pytest.mark.long
def test_the_accelerator_benchmark_runs_small():
    options = ["--size", "0.01", "--no-peer", "--limit", "300", "--models", "matches", "credit"]
    command = [sys.executable, "-m", "benchmarks.accelerator", *options]
    assert subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.count(" on cpu") == 2
