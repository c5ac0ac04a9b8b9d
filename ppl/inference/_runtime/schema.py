"""The names under which a checkpoint holds a run's state. They are its format, whatever the code calls things.

Format 2; arrays are indexed by chain first unless they are shared.

| Name | Holds |
|---|---|
| `transitions`, `divergences`, `gradient_evaluations` | counts so far |
| `position`, `log_density`, `whitened_gradient` | each chain's point, in the sampler's coordinates |
| `step_size`, `target_accept`, `dual_averaging/…` | the step size and its adaptation |
| `mass_matrix/scale`, `…/eigenvectors`, `…/eigenvalues` | the inverse mass matrix |
| `centring/<site>/…` | the sampler's coordinates for that site |
| `trajectory_floor`, `kernel/<n>` | the floor's width, and the numbers that a kernel tunes for itself |
| `window/…` | the draws of the current adaptation window |
| `rescues`, `trail` | the chains that were restarted, and where each has been |
| `values/<name>` | the stored variables at that point, by which the model is recognised |
"""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ppl._arrays import PyTree
from ppl._target import Point, Target, Tuning
from ppl.inference._adaptation.mass_matrix import Correlation
from ppl.inference._adaptation.state import Adaptation, WindowDraws
from ppl.inference._adaptation.step_size import StepSize
from ppl.inference._runtime.state import State

FORMAT = 2
Arrays = dict[str, np.ndarray]

# A state whose every leaf is the name that it is stored under.
_NAMES: Any = (
    "transitions",
    ("position", "whitened_gradient", "log_density"),
    ("step_size", *(f"dual_averaging/{name}" for name in ("log_average", "log_start", "shortfall", "updates"))),
    "target_accept",
    "mass_matrix/scale",
    ("mass_matrix/eigenvectors", "mass_matrix/eigenvalues"),
    "trajectory_floor",
    ("window/positions", "window/whitened_gradients", "window/divergences"),
    "rescues",
    "trail",
    "divergences",
    "gradient_evaluations",
)
# By how its names started in format 1, and how they do now.
_FORMAT_1 = {
    "0/chains/point/gradient": "whitened_gradient",
    "0/chains/point/": "",
    "0/chains/scale": "mass_matrix/scale",
    "0/chains/step/size": "step_size",
    "0/chains/step/": "dual_averaging/",
    **{
        f"0/chains/learnt/{name}": f"kernel/{n}"
        for n, name in enumerate(("log_length", "log_average", "mean_square", "weight"))
    },
    "0/stretch/directions": "mass_matrix/eigenvectors",
    "0/stretch/variances": "mass_matrix/eigenvalues",
    "0/slow_width": "trajectory_floor",
    "0/tuning/": "centring/",
    "0/seen/gradients": "window/whitened_gradients",
    "0/seen/": "window/",
    "0/": "",
    "1/": "values/",
}


def from_format_1(arrays: Mapping[str, np.ndarray]) -> Arrays:
    def renamed(name: str) -> str:
        return next(new + name.removeprefix(old) for old, new in _FORMAT_1.items() if name.startswith(old))

    found = {renamed(name): array for name, array in arrays.items()}
    return {"rescues": np.zeros((0, 4), int), "trail": np.zeros((len(found["position"]), 0, 0))} | found


def identity_from_format_1(identity: dict[str, Any]) -> dict[str, Any]:
    """With the switches that it had no need of, as they then always were."""
    kind, options = identity["sampler"]
    return identity | {"sampler": [kind, options | ({"floor": 1.0} if kind == "NUTS" else {})], "rescue": True}


def arrays_of(state: State, target: Target) -> Arrays:
    def parts(transitions: int, point: Point, chosen: Adaptation, *counts: Any) -> PyTree:
        mass_matrix, history = (chosen.scale, chosen.correlation), (chosen.window, chosen.rescues, chosen.trail)
        return transitions, point, chosen.step, chosen.target_accept, mass_matrix, chosen.floor_width, history, counts

    arrays = dict(zip(jax.tree.leaves(_NAMES), jax.tree.leaves(parts(*state)), strict=True))
    arrays |= {f"kernel/{n}": leaf for n, leaf in enumerate(jax.tree.leaves(state.adaptation.learnt))}
    centring = target.tuner.stored(state.adaptation.tuning) if target.tuner else {}
    return arrays | {f"centring/{name}": array for name, array in centring.items()}


def tuning_of(arrays: Arrays, target: Target) -> Tuning:
    centring = {name.removeprefix("centring/"): a for name, a in arrays.items() if name.startswith("centring/")}
    return target.tuner.restored(centring) if target.tuner else ()


def state_of(arrays: Arrays, target: Target, unlearnt: PyTree) -> State:
    found = jax.tree.map(lambda name: arrays[name] if arrays[name].ndim else arrays[name].item(), _NAMES)
    transitions, point, step, target_accept, scale, correlation, floor, window, rescues, trail, *counts = found
    leaves, kind = jax.tree.flatten(unlearnt)
    adaptation = Adaptation(
        step=StepSize(*step),
        target_accept=target_accept,
        scale=scale,
        correlation=Correlation(*correlation),
        tuning=tuning_of(arrays, target),
        floor_width=floor,
        learnt=jax.tree.unflatten(kind, [arrays[f"kernel/{n}"] for n in range(len(leaves))]),
        window=WindowDraws(*window),
        rescues=rescues,
        trail=trail,
    )
    return State(transitions, Point(*point), adaptation, *counts)
