"""What identifies a run to its checkpoint. The names, and the way that each part is hashed, are part of the format."""

from collections.abc import Sequence
from numbers import Real
from pathlib import Path

import jax
import numpy as np

from ppl._api.engines.request import Request
from ppl._utils.arrays import as_float, digest
from ppl._utils.labels import Labels, in_zone, kind_of
from ppl.ad._selection import resolve
from ppl.inference._adaptation.earlier_fit import EarlierFit
from ppl.inference._adaptation.starts import Init
from ppl.inference._runtime.engine import Engine


def identity_of(request: Request, engine: Engine) -> dict[str, object]:
    """This run's settings and digests, which a checkpoint compares with those of its stored run before it resumes."""
    settings = request.settings
    placement = request.source.placement
    sampler = engine.sampler
    target = engine.target
    options = {name: float(value) if isinstance(value, Real) else value for name, value in vars(sampler).items()}
    options.pop("ad", None)
    data = []
    labels = []
    if layout := request.source.layout:
        data = [site.value for site in layout.of_kind("observe", "data", "fixed").values()]
        # The labels of an interaction a:b hold those of its parts.
        labels = [each for dim, each in layout.dimensions.labels.items() if not dim.endswith(".part")]
    return {
        "versions": [_source_digest(), jax.__version__],
        "ad": type(resolve(sampler.ad)).__name__.replace("Auto", "Reverse"),  # the two count as one backend
        "seed": request.seed,
        "sampler": [type(sampler).__name__, options],
        "warmup": settings.warmup,
        "chains": settings.chains,
        "thin": settings.thin,
        "save_warmup": bool(settings.save_warmup),
        "dtype": placement.dtype.name,
        "device": placement.platform,
        "init": _start_digests(settings.init),
        "parameters": target.coordinates.shapes,
        "stored variables": {name: each.shape for name, each in target.record_shapes.values.items()},
        "data": digest(value.astype(float) for value in data if isinstance(value, np.ndarray)),
        "labels": digest(map(_plain_labels, labels)),
        "rescue": bool(settings.rescue),
        "program": target.digest(),
    }


def _start_digests(init: Init) -> list[dict[str, str]]:
    """For each start that was given, a digest of each of its values."""
    given = init.values if isinstance(init, EarlierFit) else init
    starts = given if isinstance(given, Sequence) else [given or {}]
    return [{name: digest([as_float(value, f"init: {name}")]) for name, value in start.items()} for start in starts]


def _plain_labels(labels: Labels) -> np.ndarray:
    """Labels as the checkpoint format hashes them: numbers, times in UTC, or text."""
    if kind_of(labels) == "times":
        return in_zone(labels, None).to_numpy("M8[ns]")
    if kind_of(labels) in ("numbers", "durations"):
        return labels.to_numpy()
    return np.array(list(map(str, labels)), str)


def _source_digest() -> str:
    """A digest of this package's source, which tells two states of it apart even if the version has not moved."""
    paths = sorted(Path(__file__).parents[2].rglob("*.py"))
    return digest(np.frombuffer(path.read_bytes(), np.uint8) for path in paths)
