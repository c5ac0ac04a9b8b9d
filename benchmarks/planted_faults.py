"""Show that the checks can fail: plant one fault at a time in a copy of the source, and run them on it."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.report import table

ROOT = Path(__file__).parents[1]
FAULTS = {
    "dropped Jacobian": ("_model/density.py", "[*priors, *jacobians, ", "[*priors, "),
    "wrong weight in the tree": (
        "inference/_kernels/nuts.py",
        "Span.of(phase, weight)",
        "Span.of(phase, 1 / weight)",
    ),
    "centring without its Jacobian": (
        "_rewrites/centring/partial.py",
        "log_density(noise) + jnp.sum(log_factor)",
        "log_density(noise)",
    ),
    "rescue without evidence": (
        "inference/_adaptation/rescue.py",
        "default=-np.inf) < least - margin",
        "default=-np.inf) < np.inf",
    ),
    "a rewrite drops a copy": (
        "_graph/peephole.py",
        "mode=mode).sum(",
        "mode=mode)[1:].sum(",
    ),
    "literals left out of the cache key": (
        "_graph/graph.py",
        "return equations, values, inputs,",
        "return equations, inputs,",
    ),
    "wrong order of Gibbs's updates": (
        "inference/_gibbs/sweep.py",
        "self._update_dense(number)\n            self._update_tree(number)",
        "self._update_tree(number)\n            self._update_dense(number)",
    ),
    "adaptation left running": (
        "inference/_runtime/hamiltonian_run.py",
        "step_size is None else 0,",
        "step_size is None else 20 * (not window),",
    ),
}
TESTS = ("graph/test_compiling", *(f"inference/test_{name}" for name in ("modes", "verification", "kernels", "warmup")))
CHECKS = {
    "quick tests": ["pytest", "-xq", "-n0", *(f"tests/{name}.py" for name in TESTS)],
    "reference draws": ["benchmarks.accuracy", "--models", "schools", "garch", "blr", "--seeds", "2"],
    "calibration": ["benchmarks.calibration", "--runs", "NUTS", "Gibbs"],
}


def row(fault, checks):
    name, right, wrong = FAULTS[fault]
    with tempfile.TemporaryDirectory() as scratch:
        for folder in ("ppl", "tests", "benchmarks"):
            shutil.copytree(ROOT / folder, Path(scratch, folder))
        shutil.copy(ROOT / "pyproject.toml", scratch)
        source = Path(scratch, "ppl", name)
        if source.read_text().count(right) != 1:
            raise SystemExit(f"{name} has changed; update the fault {fault!r}")
        source.write_text(source.read_text().replace(right, wrong))
        environment = os.environ | {
            "PYTHONPATH": scratch,
            "POSTERIORDB": str(Path(os.environ["POSTERIORDB"]).resolve()),
        }

        def verdict(check):
            command = [sys.executable, "-m", *CHECKS[check]]
            run = subprocess.run(command, cwd=scratch, env=environment, capture_output=True, text=True)
            return "missed" if run.returncode == 0 else "crashed" if "Traceback" in run.stderr else "caught"

        return [fault, *map(verdict, checks)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=list(FAULTS))
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=list(CHECKS))
    arguments = parser.parse_args()
    table(["fault", *arguments.checks], (row(fault, arguments.checks) for fault in arguments.faults))
