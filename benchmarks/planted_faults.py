"""Show that the checks can fail: plant one fault at a time in a copy of the source, and run them on it."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.report import table

ROOT = Path(__file__).parents[1]
FAULTS = {
    # From the model as written too, or the check of the compiled program would mend it.
    "dropped Jacobian": (
        "_rewrites/target.py",
        "list(layout.coordinates) if form.jacobian else layout.angles",
        "layout.angles",
    ),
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
    "a rotation that does not keep volume": (
        "inference/_kernels/hamiltonian.py",
        "offset * jnp.cos(time) + momentum * jnp.sin(time)",
        "offset * jnp.cos(time) + momentum * time",
    ),
    "rescue without evidence": (
        "inference/_adaptation/rescue.py",
        "default=-np.inf) < hopeless",
        "default=-np.inf) < np.inf",
    ),
    "a rewrite drops a copy": (
        "_speedups/devices.py",
        "tables.sum(",
        "tables[1:].sum(",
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
    "the surrogate accepts every draw": (
        "_api/engines/surrogate.py",
        "< np.diff(log_weights)",
        "< np.diff(0 * log_weights)",
    ),
    "a new unit's proposal goes unweighted": (
        "_conditional/drawing.py",
        "proposed_log_weight = density(proposed) - log_proposal",
        "proposed_log_weight = density(proposed)",
    ),
    "adaptation left running": (
        "_api/engines/hamiltonian.py",
        "step_size is None else 0)",
        "step_size is None else 20 * (not window))",
    ),
}
CHECKS = ("quick tests", "accuracy", "calibration")


class Subjects(NamedTuple):
    """What each check is run on, to reach one part of the source."""

    tests: tuple[str, ...]
    posteriors: tuple[str, ...]
    runs: tuple[str, ...]

    def commands(self, check, replications):
        limit = ["--replications", str(replications)] if replications else []
        return {
            "quick tests": [["pytest", "-xq", "-n0", *(f"tests/{name}.py" for name in self.tests)]],
            "accuracy": [["benchmarks.accuracy", "--seeds", "2", "--models", *self.posteriors]],
            "calibration": [["benchmarks.calibration", "--runs", run, *limit] for run in self.runs],
        }[check]


OF_INFERENCE = tuple(f"inference/test_{name}" for name in ("modes", "verification", "kernels", "warmup"))
OF_NUTS = Subjects(("graph/test_compiling", *OF_INFERENCE), ("schools", "garch", "blr"), ("long steps", "NUTS"))
SUBJECTS = {
    "a rotation that does not keep volume": Subjects(("inference/test_rotation",), ("diamonds",), ("rotation",)),
    "wrong order of Gibbs's updates": Subjects(("inference/test_gibbs",), ("Gibbs",), ("Gibbs",)),
    "the surrogate accepts every draw": Subjects(
        ("rewrites/test_surrogate",), ("rare events, surrogate",), ("surrogate",)
    ),
    "a new unit's proposal goes unweighted": Subjects(
        ("results/test_conditional",), ("new person, conditional",), ("conditional",)
    ),
}


def row(fault, checks, replications):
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
            for command in SUBJECTS.get(fault, OF_NUTS).commands(check, replications):
                run = subprocess.run(
                    [sys.executable, "-m", *command], cwd=scratch, env=environment, capture_output=True, text=True
                )
                print(f"{fault}, {check}:", *run.stdout.strip().splitlines()[-3:], sep="\n  ", file=sys.stderr)
                if run.returncode:
                    return "caught" if run.returncode == 1 and "Traceback" not in run.stderr else "crashed"
            return "missed"

        return [fault, *map(verdict, checks)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=list(FAULTS))
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=list(CHECKS))
    parser.add_argument("--replications", type=int, help="of the calibration, in place of each run's own number")
    arguments = parser.parse_args()
    rows = (row(fault, arguments.checks, arguments.replications) for fault in arguments.faults)
    table(["fault", *arguments.checks], rows)
