"""Check the compiled program, with all its shortcuts, against the model as written.

The two are evaluated apart, one by XLA and one by NumPy, so they differ by rounding. Where a difference is larger than
a fixed share of the terms, the reference is evaluated again with random rounding, to see if the model explains it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ppl._graph import host
from ppl._target import Centring
from ppl._utils.errors import element, first, warn
from ppl.inference._compiled import CompiledTarget

_TOLERANCE = {np.dtype("float64"): 1e-8, np.dtype("float32"): 1e-3}
_ROUNDINGS, _MARGIN = 3, 100
_MAX_ROUNDING = 0.05  # of the log density; the accept step compares energies that differ by about 1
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


def check_program(compiled: CompiledTarget, positions: np.ndarray) -> str | None:
    """What the program gets wrong at the first or the last of these points, or None.

    One that has passed before is checked in its values alone, which is where stale data or a wrong key would show.
    """
    target, as_written = compiled.target, compiled.target.as_written
    if as_written is None or (split := compiled.split) is None:
        return None

    def check(x: np.ndarray, centring: Centring) -> str | None:
        point, record = compiled.evaluate(x, centring), compiled.record(x, centring)
        log_weight = target.correction.log_weights(record.features) if target.correction else 0.0
        found = record.values | {
            "the log density": point.log_density + log_weight - record.log_jacobian,
            "the gradient": point.gradient,
        }

        def expected(apply: host.Apply) -> Figures:
            reference = as_written(x, centring, apply)
            if not (split.is_checked or target.correction):  # a surrogate's gradient is meant to differ
                reference.values["the gradient"] = host.evaluate(
                    split.as_written, target.data, x, centring, apply=apply
                )
            return reference.figures(abs(record.log_jacobian) + abs(log_weight))

        return disagreement(found, expected, compiled.placement.dtype)

    cases = [
        (positions[0], target.centring),
        *([(positions[-1], target.reparameteriser.trial)] if target.reparameteriser else []),
    ]
    cases = cases[:1] if split.is_checked else cases
    wrong = next(filter(None, (check(*compiled.placement.typed(case)) for case in cases)), None)
    split.is_checked = not wrong
    return wrong


def check_rounding(compiled: CompiledTarget, positions: np.ndarray, scale: np.ndarray, centring: Centring) -> None:
    """Warn if much of the log density is rounding: what tiny moves change beyond what the gradient explains."""
    moves = 1e-2 * np.cos(np.arange(1, 9)[:, None] * np.arange(1, compiled.dim + 1)) / np.sqrt(compiled.dim)
    point = compiled.evaluate(positions[:, None] + scale[:, None] * moves, centring)
    gradients = (point.gradient[:, 1:] + point.gradient[:, :-1]) / 2
    unexplained = np.diff(point.log_density) - np.sum(gradients * np.diff(point.position, axis=1), -1)
    # A value too coarse to change at all is no better than its spacing.
    spacing = np.spacing(np.abs(point.log_density).astype(compiled.placement.dtype))
    if (noise := np.fmax(np.median(np.abs(unexplained)), np.median(spacing))) > _MAX_ROUNDING:
        warn(
            f"float32 rounding moves the log density by about {noise:.2g}, enough to spoil the accept step "
            'and bias the draws; use dtype="float64"'
        )
