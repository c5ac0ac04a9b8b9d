"""Surrogate transitions (Liu 2001, section 9.4): move on a cheap density, and accept each draw by the exact one.

Warm-up runs on the surrogate alone. After it, a proposal from x to x′ is kept with probability w(x′) / w(x), where w
is the exact density over the surrogate. The chain then has the exact posterior, whatever the surrogate.
"""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ppl._target import Centring, Correction, Point
from ppl.inference._adaptation.windows import Window
from ppl.inference._kernels.kernel import Info
from ppl.inference._kernels.nuts import NutsKernel
from ppl.inference._runtime import draws, schema
from ppl.inference._runtime.block import Chain
from ppl.inference._runtime.hamiltonian_run import HamiltonianRun
from ppl.inference._runtime.run import Arrays, HandOver
from ppl.inference._runtime.state import State
from ppl.inference._verification import check_program

_ACCEPTANCE = 2  # the seed's stream, after those of the starts and of the transitions
_PERIOD = 2**30  # of the transitions' numbers, which have 32 bits
_JUDGED = 64  # draws
_SHIFT = 3  # in sds: a posterior that is so far from the centre may be better served by another


class PoorSurrogate(HandOver):
    def __init__(self, reason: str, centre: np.ndarray | None) -> None:
        super().__init__(reason)
        self.centre = centre  # about which it is worth fitting another


class SurrogateRun(HamiltonianRun):
    """The points of its state have the surrogate's density."""

    statistics = draws.STATISTICS | {"surrogate_accepted": bool}
    _weighed: tuple[np.ndarray | None, np.ndarray] = None, np.zeros(0)  # some positions, and their log weights

    @property
    def _correction(self) -> Correction:
        assert self.target.target.correction is not None
        return self.target.target.correction

    def _log_weights(self, positions: np.ndarray, centring: Centring) -> np.ndarray:
        return self._correction.log_weights(self.target.record(positions, centring).features, self._correction.width)

    def _current_log_weights(self, state: State) -> np.ndarray:
        if self._weighed[0] is not state.point.position:
            self._weighed = state.point.position, self._log_weights(state.point.position, state.adaptation.centring)
        return self._weighed[1]

    def _adapted(self, state: State, window: Window) -> State:
        adapted = super()._adapted(state, window)
        if state.transitions == self.adaptor.length(adapted.adaptation):
            self._judge(state)
        return adapted

    def _judge(self, state: State) -> None:
        """Hand over unless the surrogate suits the last draws of warm-up."""
        positions = np.concatenate([state.adaptation.window.positions, state.point.position[:, None]], axis=1)
        features = self.target.record(positions, state.adaptation.centring).features
        features = features.reshape(-1, features.shape[-1])
        centre, stored = features.mean(0), self._correction.stored
        fault = self._correction.judged(features[:: -(-len(features) // _JUDGED)], centre)[1]
        if fault:
            gap = centre - stored["centre"]
            may_recentre = not stored["is_recentred"] and gap @ stored["information"] @ gap > _SHIFT**2
            raise PoorSurrogate(fault, centre if may_recentre else None)
        if not np.isfinite(self._current_log_weights(state)).all():
            raise PoorSurrogate("it allows values that the model does not", None)
        if wrong := check_program(self.target, state.point.position):
            raise PoorSurrogate(f"it differs from the model as written: {wrong}", None)

    def _block(self, state: State, window: Window | None, stop: int) -> State:
        first, centring = state.transitions, state.adaptation.centring
        if window:
            chains, points, info = self._transitions(state, window, stop)
            is_stored = self.draws.stored_among(first, points.position.shape[1]) is not None
            exact = points.log_density + (self._log_weights(points.position, centring) if is_stored else 0)
            return self._after(
                state, window, chains, points, info, lp=exact, surrogate_accepted=np.ones(exact.shape, bool)
            )

        # The chains run ahead, and are scored together. All that follows the first rejection is made again.
        ahead = max(1, self._correction.width // self.adaptor.chains)
        chains, proposals, info = self._proposals(state, min(stop - first, ahead))
        log_weights = np.column_stack(
            [self._current_log_weights(state), self._log_weights(proposals.position, centring)]
        )
        with np.errstate(invalid="ignore"):
            is_accepted = self._log_uniforms(first, info.n_steps.shape[1]) < np.diff(log_weights)
        length = 1 + int(np.cumprod(is_accepted[:, :-1].all(0)).sum())
        is_accepted, info = jax.tree.map(lambda part: part[:, :length], (is_accepted, info))
        places = np.arange(self.adaptor.chains)[:, None], np.arange(length) + is_accepted
        paths = (np.concatenate([old[:, None], new], axis=1) for old, new in zip(state.point, proposals, strict=True))
        points, log_weights = Point(*(path[places] for path in paths)), log_weights[places]
        chains = chains._replace(point=Point(*(part[:, -1] for part in points)), step=state.adaptation.step)
        self._weighed = chains.point.position, log_weights[:, -1]
        exact = points.log_density + log_weights
        return self._after(state, None, chains, points, info, lp=exact, surrogate_accepted=is_accepted)

    def _repeats(self, state: State) -> int:
        """The transitions in a proposal. Where they cost less than scoring it, two make it far less like the last.

        Two of one reversible kernel are reversible too, which is not so if their lengths follow a sequence.
        """
        steps = np.pi / state.adaptation.step.size.min()  # of half an orbit
        is_cheap = steps * self.target.gradient_cost < self._correction.cost
        return 2 if is_cheap and isinstance(self.adaptor.kernel, NutsKernel) else 1

    def _proposals(self, state: State, count: int) -> tuple[Chain, Point, Info]:
        """So many proposals for each chain, each made as if those before it were accepted."""
        repeats, blocks = self._repeats(state), []
        state = state._replace(transitions=repeats * state.transitions % _PERIOD)  # which picks the random numbers
        stop = state.transitions + repeats * count
        while state.transitions < stop:
            chains, points, info = self._transitions(state, None, stop)
            state = state._replace(transitions=state.transitions + info.n_steps.shape[1], point=chains.point)
            blocks.append((points, info))

        def by_proposal(*parts: np.ndarray) -> np.ndarray:
            return np.concatenate(parts, 1).reshape(len(parts[0]), count, repeats, *parts[0].shape[2:])

        points, info = jax.tree.map(by_proposal, *blocks)
        return chains, Point(*(part[:, :, -1] for part in points)), _combined(info)

    def _log_uniforms(self, first: int, length: int) -> np.ndarray:
        """By chain and transition. They depend on nothing else, so how far the chains look ahead changes no draw."""
        seeds = (np.random.SeedSequence(self.adaptor.seed, spawn_key=(_ACCEPTANCE, first + n)) for n in range(length))
        return -np.column_stack([np.random.default_rng(seed).exponential(size=self.adaptor.chains) for seed in seeds])

    def stored(self) -> Arrays:
        arrays = super().stored()
        own = {**self._correction.stored, "log_density": arrays["log_density"]}
        exact = {"log_density": arrays["log_density"] + self._current_log_weights(self.state)}
        return arrays | exact | {f"surrogate/{name}": array for name, array in own.items()}

    def resume(self, arrays: Mapping[str, np.ndarray]) -> None:
        super().resume({**arrays, "log_density": arrays["surrogate/log_density"]})

    def numbers(self, arrays: Mapping[str, np.ndarray]) -> Arrays:
        found = super().numbers(arrays)
        log_weights = self._log_weights(arrays["position"], schema.centring_of(arrays, self.target.target))
        return found | {"log_density": found["log_density"] + log_weights}

    def attributes(self, is_whole: bool) -> dict[str, Any]:
        rows = self.draws.warmup_rows, int(self.draws.rows(self.state.transitions))
        is_accepted = self.draws.read(min(rows), rows[1])["statistics"]["surrogate_accepted"]
        rate = float(is_accepted.mean()) if is_accepted.size else np.nan
        return super().attributes(is_whole) | {"surrogate_acceptance": rate}


def _combined(info: Info) -> Info:
    """The statistics of each proposal, from those of its transitions along the last axis."""
    largest = jax.tree.map(lambda part: part.max(-1), info)
    return largest._replace(
        energy=info.energy[..., -1], acceptance_rate=info.acceptance_rate.mean(-1), n_steps=info.n_steps.sum(-1)
    )
