"""The names under which a checkpoint holds a run's state. They are its format, whatever the code calls things.

Format 3 adds the Gibbs sampler and the surrogate to format 2, and format 4 adds `hand_overs` and the digests.
Arrays are indexed by chain first unless they are shared.

| Name | Holds |
|---|---|
| `transitions`, `divergences`, `gradient_evaluations` | counts so far |
| `position`, `log_density`, `whitened_gradient` | each chain's point, in the sampler's coordinates |
| `step_size`, `target_accept`, `dual_averaging/…` | the step size and its adaptation |
| `mass_matrix/scale`, `…/eigenvectors`, `…/eigenvalues` | the inverse mass matrix |
| `centring/<site>/…` | the sampler's coordinates for that site |
| `warmup_delay`, `warmup_settled`, `refined` | what repeated windows added, if that sufficed, if steps are refined |
| `trajectory_floor/…`, `kernel/<n>` | the floor, and the numbers that a kernel tunes for itself |
| `window/…` | the draws of the current adaptation window |
| `rescues`, `trail` | the chains that were restarted, and where each has been |
| `gibbs/…` | that sampler's state, with `transitions`, `position` and the first chain's `log_density` |
| `surrogate/…` | the quadratic, and its `log_density` at each point; the gradient is then the surrogate's too |
| `hand_overs` | why each earlier kind of run gave way, as JSON |
| `values/<name>` | the stored variables at that point, by which the model is recognised |
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from ppl._target import Centring, Point, Target
from ppl._utils.arrays import PyTree
from ppl.inference._adaptation.floor import Floor
from ppl.inference._adaptation.mass_matrix import Correlation
from ppl.inference._adaptation.state import Adaptation, WindowDraws
from ppl.inference._adaptation.step_size import StepSize
from ppl.inference._runtime.run import Arrays
from ppl.inference._runtime.state import State

FORMAT = 4
_FORMAT_1_WARMUP = 350  # what `warmup=None` then meant

# A state whose every leaf is the name that it is stored under.
_NAMES: Any = (
    "transitions",
    ("position", "whitened_gradient", "log_density"),
    ("step_size", *(f"dual_averaging/{name}" for name in ("log_average", "log_start", "shortfall", "updates"))),
    "target_accept",
    "mass_matrix/scale",
    ("mass_matrix/eigenvectors", "mass_matrix/eigenvalues"),
    tuple(f"trajectory_floor/{name}" for name in ("width", "coordinate", "speed", "usual_steps")),
    ("refined", "warmup_delay", "warmup_settled"),
    tuple(f"window/{name}" for name in ("positions", "whitened_gradients", "log_densities", "divergences", "steps")),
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
    "0/slow_width": "trajectory_floor/width",
    "0/tuning/": "centring/",
    "0/seen/gradients": "window/whitened_gradients",
    "0/seen/": "window/",
    "0/": "",
    "1/": "values/",
}


class Stored(NamedTuple):
    """A checkpoint's run, in the current format."""

    identity: dict[str, Any]
    arrays: Arrays
    equivalents: Mapping[str, Any]  # by part of the identity, another value that means the same run
    is_resumable: bool = True  # false if it has to start again


def converted(version: int, identity: dict[str, Any], arrays: Arrays) -> Stored:
    """The one place that knows of earlier formats."""
    if version > 1:
        return Stored(identity, arrays, {})
    arrays, (kind, options) = _arrays_from_format_1(arrays), identity["sampler"]
    switches = {"floor": 1.0, "refine": "auto"} if kind == "NUTS" else {}  # as they then always were
    return Stored(
        identity=identity | {"sampler": [kind, options | switches], "rescue": True},
        arrays=arrays,
        equivalents={"warmup": None} if identity["warmup"] == _FORMAT_1_WARMUP else {},
        is_resumable=bool(arrays["transitions"] >= identity["warmup"]),  # its warm-up had other windows
    )


def _arrays_from_format_1(arrays: Mapping[str, np.ndarray]) -> Arrays:
    def renamed(name: str) -> str:
        return next(new + name.removeprefix(old) for old, new in _FORMAT_1.items() if name.startswith(old))

    found = {renamed(name): array for name, array in arrays.items()}
    chains = len(found["position"])
    later = {"rescues": np.zeros((0, 4), int), "trail": np.zeros((chains, 0, 0)), "warmup_settled": np.array(True)}
    later |= {"window/log_densities": np.zeros((chains, 0))}
    for site in (
        name.removesuffix("/unit") for name in found if name.startswith("centring/") and name.endswith("/unit")
    ):
        later[f"{site}/coupling"] = np.ones_like(found[f"{site}/unit"])
        later[f"{site}/nested"] = later[f"{site}/share"] = np.zeros_like(found[f"{site}/unit"])
        later[f"{site}/degree"] = np.minimum(found[f"{site}/precision"] * found[f"{site}/unit"] ** 2, 1)
    absent = ("trajectory_floor/coordinate", "trajectory_floor/speed", "trajectory_floor/usual_steps", "window/steps")
    return later | dict.fromkeys((*absent, "refined", "warmup_delay"), np.array(0)) | found


def arrays_of(state: State, target: Target) -> Arrays:
    def parts(transitions: int, point: Point, chosen: Adaptation, *counts: Any) -> PyTree:
        mass_matrix, history = (chosen.scale, chosen.correlation), (chosen.window, chosen.rescues, chosen.trail)
        flags = chosen.is_refined, chosen.delay, chosen.has_settled
        return transitions, point, chosen.step, chosen.target_accept, mass_matrix, chosen.floor, flags, history, counts

    arrays = dict(zip(jax.tree.leaves(_NAMES), jax.tree.leaves(parts(*state)), strict=True))
    arrays |= {f"kernel/{n}": leaf for n, leaf in enumerate(jax.tree.leaves(state.adaptation.learnt))}
    centring = target.reparameteriser.stored(state.adaptation.centring) if target.reparameteriser else {}
    return arrays | {f"centring/{name}": array for name, array in centring.items()}


def centring_of(arrays: Mapping[str, np.ndarray], target: Target) -> Centring:
    centring = {name.removeprefix("centring/"): a for name, a in arrays.items() if name.startswith("centring/")}
    return target.reparameteriser.restored(centring) if target.reparameteriser else ()


def state_of(arrays: Mapping[str, np.ndarray], target: Target, unlearnt: PyTree) -> State:
    found = jax.tree.map(lambda name: arrays[name] if arrays[name].ndim else arrays[name].item(), _NAMES)
    transitions, point, step, target_accept, scale, correlation, floor, flags, window, rescues, trail, *counts = found
    leaves, kind = jax.tree.flatten(unlearnt)
    adaptation = Adaptation(
        step=StepSize(*step),
        target_accept=target_accept,
        scale=scale,
        correlation=Correlation(*correlation),
        centring=centring_of(arrays, target),
        floor=Floor(*floor),
        is_refined=bool(flags[0]),
        delay=flags[1],
        has_settled=flags[2],
        learnt=jax.tree.unflatten(kind, [arrays[f"kernel/{n}"] for n in range(len(leaves))]),
        window=WindowDraws(*window),
        rescues=rescues,
        trail=trail,
    )
    return State(transitions, Point(*point), adaptation, *counts)
