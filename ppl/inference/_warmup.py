"""What happens on the host at the end of each warm-up window."""

import jax
import numpy as np

from ppl.inference._engine import Engine
from ppl.inference._hamiltonian import Point
from ppl.inference._kernel import Sampler
from ppl.inference._metric import agreement, fit_metric
from ppl.inference._rescue import rescues
from ppl.inference._schedule import Window
from ppl.inference._state import Seen, State
from ppl.inference._step_size import StepSize

FIRST_STEP = 0.25
_TOLERATED = 0.002  # the share of divergent transitions that late warm-up lets pass
_LAST_RESORT = 0.8  # what the step size is multiplied by if the very last window diverged
_CENTRING_DRAWS = 200
_MAX_WIDTH = 4.0  # a heavy tail has no width to cross, so what it can add to a trajectory is bounded


def end_window(
    state: State, window: Window, engine: Engine, sampler: Sampler, is_last: bool, movable: np.ndarray
) -> State:
    chains, dim = state.chains.scale.shape
    diverged = window.heeds_divergences and state.seen.divergences > _TOLERATED * chains * (window.stop - window.start)
    log_step, old_scale = _pooled(state.chains.step.log_average), state.chains.scale
    if window.fits_metric:
        state = _refit(state, window, engine, sampler.metric)
    if sampler.step_size is None:
        # A step that suited a very different metric says nothing about this one.
        changed = np.abs(np.log(state.chains.scale / old_scale)).max() > np.log(10)
        step = np.maximum(np.exp(log_step), FIRST_STEP if changed else 0) * (
            _LAST_RESORT if diverged and is_last else 1
        )
        state = state._replace(
            chains=state.chains._replace(
                step=StepSize.starting_at(step), learnt=engine.kernel.settle(state.chains.learnt)
            ),
            target_accept=(1 + state.target_accept) / 2 if diverged else state.target_accept,
        )
    if window.rescues:
        state = _rescued(state, engine, movable)
    return state._replace(seen=Seen.nothing(chains, dim))


def _rescued(state: State, engine: Engine, movable: np.ndarray) -> State:
    counts = []

    def evaluate(positions: np.ndarray) -> Point:
        counts.append(len(positions))
        return engine.evaluate_rows(positions, state.tuning)

    with np.errstate(all="ignore"):
        moves = rescues(evaluate, state.chains.point, state.chains.scale, movable, engine.placement.dtype)
    sources = np.arange(len(movable))
    for move in moves:
        sources[move.chain] = move.source
    return state._replace(
        chains=jax.tree.map(lambda part: part[sources], state.chains),
        gradient_evaluations=state.gradient_evaluations + sum(counts),
        rescues=np.array([*state.rescues, *((state.transitions, *move) for move in moves)], int).reshape(-1, 4),
    )


def slow_width(whitened: np.ndarray) -> float:
    """The largest standard deviation among the coordinates whose successive draws are clearly alike, or 0."""
    chains, draws, dim = whitened.shape
    x = whitened - whitened.mean(1, keepdims=True)
    variance, lagged = np.mean(x * x, (0, 1)), np.mean(x[:, 1:] * x[:, :-1], (0, 1))
    by_chance = np.sqrt(2 * np.log(2 * dim) / (chains * draws))  # the largest of so many correlations
    return min(float(np.sqrt(variance.max(where=lagged > by_chance * variance, initial=0))), _MAX_WIDTH)


def _pooled(log_step: np.ndarray) -> np.ndarray:
    agrees = agreement(log_step)
    return np.where(agrees, log_step[agrees].mean(), log_step) if agrees.any() else log_step


def _refit(state: State, window: Window, engine: Engine, kind: str) -> State:
    """A new centring and metric. The window's last draw is the chains' current point."""
    point, scale, stretch, tuning = state.chains.point, state.chains.scale, state.stretch, state.tuning
    positions, evaluations = state.seen.positions, state.gradient_evaluations
    gradients = stretch.apply(state.seen.gradients, -1) / scale[:, None]
    if window.fits_centring and (tuner := engine.target.tuner) is not None:
        stride = max(1, min(positions.shape[1] // 5, round(positions.shape[1] * len(scale) / _CENTRING_DRAWS)))
        positions, gradients = (part[:, (part.shape[1] - 1) % stride :: stride] for part in (positions, gradients))
        notes = engine.record(positions, tuning).notes
        with np.errstate(all="ignore"):
            proposed = tuner.refit(tuning, gradients, notes)
            moved = engine.evaluate(tuner.move(proposed, positions, notes), proposed)
        evaluations += moved.log_density.size
        if np.isfinite(moved.log_density).all() and np.isfinite(moved.gradient).all():
            positions, gradients, tuning = moved.position, moved.gradient, proposed
            point = point._replace(position=positions[:, -1], log_density=moved.log_density[:, -1])
    if kind != "unit":
        scale, stretch = fit_metric(positions, gradients, scale, kind, engine.gradient_cost)
        if window.fits_length:
            state = state._replace(slow_width=slow_width(stretch.apply(positions / scale[:, None], -1)))
    point = point._replace(gradient=stretch.apply(scale * gradients[:, -1]))
    chains = state.chains._replace(point=point, scale=scale)
    return state._replace(chains=chains, stretch=stretch, tuning=tuning, gradient_evaluations=evaluations)
