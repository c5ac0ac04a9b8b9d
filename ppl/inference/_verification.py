"""Check the compiled program, with all its shortcuts, against the model as written.

The two are evaluated apart, one by XLA and one by NumPy, so they differ by rounding. Where a difference is larger than
a fixed share of the terms, the reference is evaluated again with random rounding, to see if the model explains it.
A *figure* is a named number or array that both sides work out: the log density, the gradient, or a stored value.
It comes with a *size*, that of the terms it was made from. A *shortcut* is a rewrite, a cache or the like, for speed.
A *centring* says how far each hierarchical parameter is centred. A *surrogate* is a cheap approximate density, whose
*correction* gives the log weight that makes it exact.
"""

from collections.abc import Callable

import numpy as np

from ppl._graph import host
from ppl._target import Centring, Figures
from ppl._utils.errors import element, first, warn
from ppl.inference._compiled import CompiledTarget

# The share of a figure's size that passes with no second look: about half the digits of each precision.
_TOLERANCE = {"float64": 1e-8, "float32": 1e-3}
# So few random roundings give only the order of the noise, so a fault must exceed it by two more orders.
_ROUNDINGS = 3
_MARGIN = 100
_MAX_ROUNDING = 0.05  # of the log density; the accept step compares energies that differ by about 1


@np.errstate(all="ignore")
def disagreement(
    found: dict[str, np.ndarray], expected: Callable[[host.Apply], Figures], dtype: np.dtype
) -> str | None:
    """Words for the first figure that is not as expected, or None. Entries that are not finite are passed over.

    `expected` works out the reference, given a way to evaluate each equation on the host.
    """
    roughly: list[Figures] = []  # the reference under each random rounding, once some figure needs it
    for what, (value, size) in expected(host.apply).items():
        value = np.asarray(value)
        if what not in found or np.shape(found[what]) != value.shape or value.dtype.kind != "f":
            continue
        excess = np.abs(found[what] - value) - _TOLERANCE[dtype.name] * (1 + size)
        is_suspect = np.isfinite(excess) & (excess > 0)
        if not is_suspect.any():
            continue
        roughly = roughly or [expected(host.roughly(seed)) for seed in range(_ROUNDINGS)]
        errors = np.abs([figures[what][0] - value for figures in roughly])
        noise = errors.max(where=np.isfinite(value), initial=0)
        is_wrong = is_suspect & (excess > _MARGIN * noise)
        if is_wrong.any():
            index = first(is_wrong)
            return f"{element(what, index)} is {found[what][index]:.9g}, not {value[index]:.9g}"
    return None


def check_program(compiled: CompiledTarget, positions: np.ndarray) -> str | None:
    """Words for what the compiled program gets wrong, or None. A model that runs in Python is not checked.

    The log density, the gradient and the stored values are compared at the first position. They are compared again at
    the last, under a test centring in which no part of the change of coordinates is the identity.

    The outcome is noted in `split.is_checked`. A program that has passed before skips the gradient and the second
    position, since stale data or a wrong cache key would show in the rest.
    """
    target = compiled.target
    as_written = target.as_written
    split = compiled.split
    if as_written is None or split is None:
        return None

    def fault_at(x: np.ndarray, centring: Centring) -> str | None:
        x, centring = compiled.placement.typed((x, centring))
        point = compiled.evaluate(x, centring)
        record = compiled.record(x, centring)
        log_weight = target.correction.log_weights(record.features) if target.correction else 0.0
        found = record.values | {
            "the log density": point.log_density + log_weight - record.log_jacobian,
            "the gradient": point.gradient,
        }

        def expected(apply: host.Apply) -> Figures:
            reference = as_written(x, centring, apply)
            if not (split.is_checked or target.correction):  # a surrogate's gradient is meant to differ
                gradient = host.evaluate(split.as_written, target.data, x, centring, apply=apply)
                reference.values["the gradient"] = gradient
            return reference.figures(abs(record.log_jacobian) + abs(log_weight))

        return disagreement(found, expected, compiled.placement.dtype)

    fault = fault_at(positions[0], target.centring)
    if not fault and not split.is_checked and target.reparameteriser:
        fault = fault_at(positions[-1], target.reparameteriser.trial)
    split.is_checked = not fault
    return fault


@np.errstate(invalid="ignore")
def check_rounding(compiled: CompiledTarget, positions: np.ndarray, scale: np.ndarray, centring: Centring) -> None:
    """Warn if rounding moves the log density enough to bias the draws.

    The rounding is measured near each position, as the change over tiny moves that the gradient does not explain.
    `scale` has each chain's width in each coordinate.
    """
    # Eight moves that take no random numbers. At a hundredth of a width, the trapezoid rule is all but exact.
    moves = 1e-2 * np.cos(np.arange(1, 9)[:, None] * np.arange(1, compiled.dim + 1)) / np.sqrt(compiled.dim)
    near = compiled.evaluate(positions[:, None] + scale[:, None] * moves, centring)
    mean_gradients = (near.gradient[:, 1:] + near.gradient[:, :-1]) / 2
    explained = np.sum(mean_gradients * np.diff(near.position, axis=1), -1)
    unexplained = np.abs(np.diff(near.log_density) - explained)
    # A value too coarse to change at all is no better than its spacing.
    spacing = np.spacing(np.abs(near.log_density).astype(compiled.placement.dtype))
    is_finite = np.isfinite(unexplained)  # a move may have left the support
    if not is_finite.any():
        return
    noise = max(np.median(unexplained[is_finite]), np.median(spacing[:, 1:][is_finite]))
    if noise > _MAX_ROUNDING:
        warn(
            f"float32 rounding moves the log density by about {noise:.2g}, enough to spoil the accept step "
            'and bias the draws; use dtype="float64"'
        )
