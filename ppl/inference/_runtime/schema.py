"""The names under which a checkpoint holds a run's state. They are its format, whatever the code calls things.

An engine is a way to sample, and it hands over to another if it does not suit the model. A centring says how far each
hierarchical parameter is centred. A run's identity holds the settings and digests that a resumed run must match.

Format 3 adds the Gibbs sampler and the surrogate to format 2, and format 4 adds `engine`, `hand_overs`, the rotation
and the digests.
Arrays are indexed by chain first unless they are shared.

| Name | Holds |
|---|---|
| `engine` | the name of the engine that made it |
| `transitions`, `divergences`, `gradient_evaluations` | counts so far |
| `position`, `log_density`, `whitened_gradient` | each chain's point, in the sampler's coordinates |
| `step_size`, `target_accept`, `dual_averaging/…` | the step size and its adaptation |
| `mass_matrix/scale`, `…/eigenvectors`, `…/eigenvalues` | the inverse mass matrix |
| `centring/<site>/…` | the sampler's coordinates for that site |
| `warmup_delay`, `warmup_settled`, `refined` | extra warm-up, whether it sufficed, whether steps are split |
| `rotation/…`, `fixed_length` | the normal whose flow is followed, and whether NUTS has given way to a fixed length |
| `trajectory_floor/…`, `kernel/<n>` | a trajectory's least length, and the numbers that a kernel tunes for itself |
| `window/…` | the draws of the current adaptation window |
| `rescues`, `trail` | the chains that were restarted, and where each has been |
| `gibbs/…` | that sampler's state, with `transitions`, `position` and the first chain's `log_density` |
| `surrogate/…` | the quadratic, and its `log_density` at each point; the gradient is then the surrogate's too |
| `hand_overs` | why each earlier engine gave way, as JSON |
| `values/<name>` | the stored variables at that point, by which the model is recognised |
"""

# mypy: disable-error-code="arg-type"

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from ppl._target import Centring, Point, Target
from ppl._utils.arrays import PyTree
from ppl.inference._adaptation.floor import Floor
from ppl.inference._adaptation.mass_matrix import Correlation
from ppl.inference._adaptation.rotation import FittedNormal
from ppl.inference._adaptation.state import Adaptation, HamiltonianState, WindowDraws
from ppl.inference._adaptation.step_size import StepSize
from ppl.inference._runtime.engine import NamedArrays

FORMAT = 4
_FORMAT_1_WARMUP = 350  # what `warmup=None` then meant
Identity = dict[str, Any]  # JSON


def _within(folder: str, *names: str) -> list[str]:
    return [f"{folder}/{name}" for name in names]


# A state whose every leaf is the name that it is stored under. The centring and the kernel's tuning (`learnt`) vary in
# structure, so they are left out here and stored apart.
_NAMES = HamiltonianState(
    point=Point("position", "whitened_gradient", "log_density"),
    adaptation=Adaptation(
        step=StepSize("step_size", *_within("dual_averaging", "log_average", "log_start", "shortfall", "updates")),
        target_accept="target_accept",
        scale="mass_matrix/scale",
        correlation=Correlation(*_within("mass_matrix", "eigenvectors", "eigenvalues")),
        centring=(),
        normal=FittedNormal(*_within("rotation", "centre", "rotates", "pace", "is_allowed")),
        floor=Floor(*_within("trajectory_floor", "width", "coordinate", "speed", "usual_steps")),
        learnt=(),
        is_refined="refined",
        is_fixed_length="fixed_length",
        delay="warmup_delay",
        has_settled="warmup_settled",
        window=WindowDraws(
            *_within("window", "positions", "whitened_gradients", "log_densities", "divergences", "steps", "stuck")
        ),
        rescues="rescues",
        trail="trail",
    ),
    gradient_evaluations="gradient_evaluations",
)
# From the prefix of a name in format 1 to its prefix now. The first that matches is used, so the order matters.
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


class StoredRun(NamedTuple):
    """A checkpoint's run, in the current format."""

    identity: Identity
    arrays: NamedArrays
    equivalents: Identity  # by part of the identity, another value that means the same run
    is_resumable: bool = True  # false if it has to start again


def converted(version: int, identity: Identity, arrays: NamedArrays) -> StoredRun:
    """A run that was stored in format `version`, brought up to the current format."""
    stored = StoredRun(identity, arrays, {})
    if version < 2:
        stored = _from_format_1(stored)
    if version < 4:
        stored = _from_format_3(stored)
    return stored


def _from_format_3(stored: StoredRun) -> StoredRun:
    """A run of format 2 or 3 in format 4. Its engine is inferred, and it goes on with no coordinate rotating."""
    identity = dict(stored.identity)
    kind, options = identity["sampler"]
    if identity.pop("device layout") == "threads":
        identity["device"] = "cpu"
    chains, dim = stored.arrays["position"].shape
    if kind == "Gibbs":
        added = {"engine": np.array("gibbs"), "divergences": np.zeros(chains, int)}
    else:
        identity["sampler"] = [kind, options | {"rotate": "auto"}]
        engine = "surrogate" if "surrogate/log_density" in stored.arrays else "hamiltonian"
        added = {"engine": np.array(engine), "fixed_length": np.array(False), "window/stuck": np.array(0)}
        no_rotation = FittedNormal.none(dim, is_allowed=False)
        added |= zip(_NAMES.adaptation.normal, map(np.array, no_rotation), strict=True)
    return stored._replace(identity=identity, arrays=stored.arrays | added)


def _from_format_1(stored: StoredRun) -> StoredRun:
    """The run in format 2. One that was still in warm-up has to start again."""
    identity = stored.identity
    kind, options = identity["sampler"]
    switches = {"floor": 1.0, "refine": "auto"} if kind == "NUTS" else {}  # as they then always were
    arrays = _arrays_from_format_1(stored.arrays)
    return StoredRun(
        identity=identity | {"sampler": [kind, options | switches], "rescue": True},
        arrays=arrays,
        equivalents={"warmup": None} if identity["warmup"] == _FORMAT_1_WARMUP else {},
        is_resumable=bool(arrays["transitions"] >= identity["warmup"]),  # its warm-up had other windows
    )


def _arrays_from_format_1(arrays: Mapping[str, np.ndarray]) -> NamedArrays:
    """The arrays under their names of format 2, with neutral values for those that format 1 lacks."""

    def renamed(name: str) -> str:
        return next(new + name.removeprefix(old) for old, new in _FORMAT_1.items() if name.startswith(old))

    found = {renamed(name): array for name, array in arrays.items()}
    chains = len(found["position"])
    defaults = {
        "rescues": np.zeros((0, 4), int),
        "trail": np.zeros((chains, 0, 0)),
        "warmup_settled": np.array(True),
        "window/log_densities": np.zeros((chains, 0)),
    }
    for name, unit in found.items():
        if name.startswith("centring/") and name.endswith("/unit"):
            site = name.removesuffix("/unit")
            defaults[f"{site}/coupling"] = np.ones_like(unit)
            defaults[f"{site}/nested"] = np.zeros_like(unit)
            defaults[f"{site}/share"] = np.zeros_like(unit)
            defaults[f"{site}/degree"] = np.minimum(found[f"{site}/precision"] * unit**2, 1)
    zeros = [
        *_within("trajectory_floor", "coordinate", "speed", "usual_steps"),
        "window/steps",
        "refined",
        "warmup_delay",
    ]
    return defaults | dict.fromkeys(zeros, np.array(0)) | found


def arrays_of(state: HamiltonianState, target: Target) -> NamedArrays:
    """A Hamiltonian state's arrays, under the names that a checkpoint gives them."""
    adaptation = state.adaptation
    fixed = state._replace(adaptation=adaptation._replace(centring=(), learnt=()))
    arrays = dict(zip(jax.tree.leaves(_NAMES), jax.tree.leaves(fixed), strict=True))
    arrays |= {f"kernel/{number}": leaf for number, leaf in enumerate(jax.tree.leaves(adaptation.learnt))}
    centring = target.reparameteriser.stored(adaptation.centring) if target.reparameteriser else {}
    return arrays | {f"centring/{name}": array for name, array in centring.items()}


def centring_of(arrays: Mapping[str, np.ndarray], target: Target) -> Centring:
    """The centring among stored arrays."""
    own = {name.removeprefix("centring/"): array for name, array in arrays.items() if name.startswith("centring/")}
    return target.reparameteriser.restored(own) if target.reparameteriser else ()


def state_of(arrays: Mapping[str, np.ndarray], target: Target, unlearnt: PyTree) -> HamiltonianState:
    """The state that `arrays_of` stored. `unlearnt` has the structure of the kernel's own tuning."""
    state = jax.tree.map(lambda name: arrays[name] if arrays[name].ndim else arrays[name].item(), _NAMES)
    leaves, structure = jax.tree.flatten(unlearnt)
    learnt = jax.tree.unflatten(structure, [arrays[f"kernel/{number}"] for number in range(len(leaves))])
    return state._replace(adaptation=state.adaptation._replace(centring=centring_of(arrays, target), learnt=learnt))
