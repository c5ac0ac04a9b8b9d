"""Check the compiled program, with all its shortcuts, against the model as written.

The two are evaluated apart, one by XLA and one by NumPy, so they differ by rounding. Where a difference is larger than
a fixed share of the terms, the reference is evaluated again with random rounding, to see if the model explains it.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ppl._compiler import host
from ppl._errors import element, first
from ppl.inference._engine import Engine

_TOLERANCE = {np.dtype("float64"): 1e-8, np.dtype("float32"): 1e-3}
_ROUNDINGS, _MARGIN = 3, 100
Figures = dict[str, tuple[Any, Any]]  # by what it is, a value and the size of what it was summed from


def disagreement(
    found: dict[str, Any], expected: Callable[[Callable[..., Any]], Figures], dtype: np.dtype
) -> str | None:
    """The first figure that is not as expected. One that is not finite on either side tells nothing."""
    with np.errstate(all="ignore"):
        reference = expected(host.apply)
        again: list[Figures] = []
        for what, (value, size) in reference.items():
            if what not in found or np.shape(found[what]) != np.shape(value) or np.asarray(value).dtype.kind != "f":
                continue
            excess = np.abs(found[what] - value) - _TOLERANCE[dtype] * (1 + size)
            if (np.isfinite(excess) & (excess > 0)).any():
                again = again or [expected(host.roughly(seed)) for seed in range(_ROUNDINGS)]
                noise = np.max([np.abs(each[what][0] - value) for each in again])
                if (wrong := np.isfinite(excess) & (excess > _MARGIN * noise)).any():
                    index = first(wrong)
                    return f"{element(what, index)} is {found[what][index]:.9g}, not {np.asarray(value)[index]:.9g}"
    return None


def _largest(array: Any) -> Any:
    return np.abs(array).max(where=np.isfinite(array), initial=0)


def check_program(engine: Engine, positions: np.ndarray) -> str | None:
    """What the program gets wrong near these points, one for each chain, or None."""
    target = engine.target
    tunings: Iterable[Any] = [target.tuning, target.tuner.trial] if target.tuner else [target.tuning]
    for chain, tuning in zip((0, -1), tunings, strict=False) if target.as_written else ():
        point, record = engine.evaluate(positions[:, None], tuning), engine.record(positions[:, None], tuning)
        x, tuning = engine.signature.typed((positions[chain], tuning))
        stretch = record.log_stretch[chain, 0]
        found = {name: values[chain, 0] for name, values in record.values.items()}
        found |= {"the log density": point.log_density[chain, 0] - stretch, "the gradient": point.gradient[chain, 0]}

        def expected(step: Callable[..., Any], x: Any = x, tuning: Any = tuning, stretch: Any = stretch) -> Figures:
            assert target.as_written is not None
            terms, values = target.as_written(x, tuning, step)
            size = abs(stretch) + sum(np.abs(term).sum() for term in terms)
            figures = {"the log density": (sum(np.sum(term, dtype=float) for term in terms), size)}
            if engine.plain_gradient is not None:
                gradient = engine.plain_gradient(x, tuning, step)
                figures["the gradient"] = gradient, _largest(gradient)
            return figures | {name: (value, _largest(value)) for name, value in values.items()}

        if wrong := disagreement(found, expected, engine.placement.dtype):
            return wrong
    return None
