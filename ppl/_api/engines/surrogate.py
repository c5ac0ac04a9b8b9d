"""The surrogate engine (Liu 2001, section 9.4): move on a cheap density, and accept each draw by the exact one.

Warm-up runs on the surrogate alone. After it, a proposal from x to x′ is kept with probability w(x′) / w(x), where w
is the exact density over the surrogate. The chain then has the exact posterior, whatever the surrogate.

To score a draw is to compute its log w, in a pass over the rows. That reads only its features, such as coefficients.
The surrogate is a quadratic about a centre, and the correction is the object that holds it and scores draws.

An offer is an engine's estimated seconds on one placement, which is the devices and the precision of a run. To hand
over is to give the run up to another engine. A block is the transitions of one call of `step`.
"""

import math
from collections.abc import Mapping
from functools import partial
from typing import ClassVar

import jax
import numpy as np

from ppl._api.engines.hamiltonian import HamiltonianEngine, exact_form
from ppl._api.engines.request import Offer, Request, TryAgain
from ppl._rewrites.target import Form
from ppl._target import Centring, Correction, Point
from ppl.inference._adaptation.optimised_starts import where_starts_lead
from ppl.inference._adaptation.state import HamiltonianState
from ppl.inference._kernels.kernel import Info
from ppl.inference._kernels.nuts import NutsKernel
from ppl.inference._placement import Placement
from ppl.inference._prices import TRANSITIONS, Work, nuts_seconds
from ppl.inference._runtime import schema
from ppl.inference._runtime.engine import Attributes, HandOver, Moves, NamedArrays
from ppl.inference._runtime.hamiltonian import HamiltonianDraw
from ppl.inference._surrogate.request import Wanted
from ppl.inference._verification import check_program

_LEAST_WARMUP = 50  # with less, its last draws cannot tell whether a surrogate suits
_PASSES = 8  # the steps of NUTS that scoring a draw is priced at, with its share of fitting the surrogate
_ACCEPTANCE = 2  # the seed's stream for the accept step, after those of the starts and of the transitions
_PERIOD = 2**30  # of the transitions' numbers, which have 32 bits
_JUDGED = 64  # draws, which give the spread of the weights to about a tenth
_SHIFT = 3  # in sds, a judgement: a poor surrogate whose centre is so far from the draws' mean is refitted there, once


def offer(request: Request, placement: Placement, to_beat: float) -> Offer | None:
    """An offer if the settings allow a surrogate. Whether the model is a tall regression shows only as it is built.

    An accelerator takes a gradient as quickly as the host scores a draw, so it has no use for a surrogate.
    """
    settings = request.settings
    is_possible = settings.rewrite and settings.planned_warmup >= _LEAST_WARMUP
    is_possible = is_possible and placement.on_cpu and placement.dtype == np.float64
    if not (is_possible or request.resumed == SurrogateEngine.name):
        return None
    moving = nuts_seconds(Work(0), request.source.dim, placement)
    scoring = request.source.work.seconds(placement, TRANSITIONS * _PASSES)
    return Offer(SurrogateEngine.name, moving + scoring, partial(_built, request))


def _built(request: Request, centre: np.ndarray | None = None) -> "SurrogateEngine | None":
    """The engine, or None if the model has no surrogate that would save time.

    The surrogate is the checkpoint's if there is one. Otherwise it is fitted about `centre`, or about the likelihood's
    mode. If there is none, the exact target that was made is left in the request for the Hamiltonian engine.
    """
    source = request.source

    def bulk() -> np.ndarray:
        """Where the starts climb to on the exact density."""
        exact = source.compiled(source.target(Form()).keeping([]))
        return where_starts_lead(exact, request.settings.chains, request.settings.init, request.seed)

    stored = request.saved.arrays("surrogate/") if request.saved else {}
    stored.pop("log_density", None)
    form = exact_form(request)._replace(rewrite=True, surrogate=Wanted(bulk, centre, stored or None))
    target = request.target(form)
    if target.correction is None:
        request.exact_targets[source.placement] = target
        return None
    return SurrogateEngine(request, target, form)


class SurrogateEngine(HamiltonianEngine):
    """The Hamiltonian engine on a surrogate, with an accept step. Its state has the surrogate's density."""

    name = "surrogate"
    statistics: ClassVar[Mapping[str, type]] = {**HamiltonianEngine.statistics, "surrogate_accepted": bool}
    _weighed: tuple[np.ndarray | None, np.ndarray] = None, np.zeros(0)  # the latest positions, and their log weights

    def init(self) -> HamiltonianState:
        state = super().init()
        if self.target.correction is None:  # the check of the program has taken every shortcut away
            raise HandOver("it differs from the model as written")
        return state

    @property
    def _correction(self) -> Correction:
        assert self.target.correction is not None
        return self.target.correction

    def _log_weights(self, positions: np.ndarray, centring: Centring) -> np.ndarray:
        """The log w of each position: the exact log density less the surrogate's."""
        features = self.compiled.record(np.asarray(positions), centring).features
        return self._correction.log_weights(features, self._correction.width)

    def _current_log_weights(self, state: HamiltonianState) -> np.ndarray:
        """The log w where each chain stands. It is scored again only if the positions are a new array."""
        position = state.point.position
        if self._weighed[0] is not position:
            self._weighed = position, self._log_weights(position, state.adaptation.centring)
        return self._weighed[1]

    def step(self, state: HamiltonianState, first: int, most: int) -> tuple[HamiltonianState, Moves]:
        """A block of transitions. Those of warm-up have no accept step, and are scored only if they are stored."""
        if first >= self.warmup(state):
            return self._corrected_step(state, first, most)
        state, moves = super().step(state, first, most)
        lp = moves.statistics["lp"]
        if self._request.settings.save_warmup:
            lp = lp + self._log_weights(np.asarray(moves.positions), state.adaptation.centring)
        return state, _with_exact_density(moves, lp, is_accepted=np.ones(lp.shape, bool))

    def _corrected_step(self, state: HamiltonianState, first: int, most: int) -> tuple[HamiltonianState, Moves]:
        """A block of transitions after warm-up, each accepted or rejected by the exact density.

        Each chain makes several proposals in a row, as if all were accepted, so that they can be scored in one pass.
        Those after the first rejection in any chain are thrown away, and the next block makes them again.
        """
        chains = self._chains(state)
        count = min(most, max(1, self._correction.width // self.adaptor.chains))
        proposals, info = self._proposals(state, first, count)
        proposed_weights = self._log_weights(proposals.position, state.adaptation.centring)
        log_weights = np.column_stack([self._current_log_weights(state), proposed_weights])
        with np.errstate(invalid="ignore"):
            is_accepted = self._log_uniforms(first, count) < np.diff(log_weights)

        # The block ends with the first proposal that some chain rejects, which leaves that chain where it was.
        all_accept = is_accepted[:, :-1].all(0)
        length = 1 + int(np.cumprod(all_accept).sum())
        is_accepted, info = jax.tree.map(lambda part: part[:, :length], (is_accepted, info))
        # A path is a chain's current point and then its proposals, so draw t is entry t + 1, or t if that is rejected.
        places = np.arange(self.adaptor.chains)[:, None], np.arange(length) + is_accepted
        paths = jax.tree.map(lambda old, new: np.concatenate([old[:, None], new], axis=1), state.point, proposals)
        points, log_weights = jax.tree.map(lambda path: path[places], (paths, log_weights))

        chains = chains._replace(point=Point(*(part[:, -1] for part in points)))
        self._weighed = chains.point.position, log_weights[:, -1]
        state, moves = self._after(state, first, chains, HamiltonianDraw(points, info))
        return state, _with_exact_density(moves, points.log_density + log_weights, is_accepted)

    def _proposals(self, state: HamiltonianState, first: int, count: int) -> HamiltonianDraw:
        """So many proposals for each chain, each made as if those before it were accepted."""
        repeats = self._repeats(state)
        control = self._control(state.adaptation, None)
        number = repeats * first % _PERIOD  # which picks the random numbers
        _, draws = self._program(state.adaptation).exactly(control, self._chains(state), number, repeats * count)
        points, info = jax.tree.map(lambda part: part.reshape(len(part), count, repeats, *part.shape[2:]), draws)
        return HamiltonianDraw(Point(*(part[:, :, -1] for part in points)), _combined(info))

    def _repeats(self, state: HamiltonianState) -> int:
        """How many transitions on the surrogate make one proposal: 1 or 2.

        Two give a proposal far less like the last, which pays if a transition costs less than scoring does. The accept
        step needs the pair to be reversible, so both must follow the same rule. That holds for plain NUTS, but not
        where lengths or step sizes vary with the transition's number, as in ChEES or when coordinates rotate.
        """
        steps = np.pi / state.adaptation.step.size.min()  # of half an orbit
        is_cheap = steps * self.compiled.gradient_cost < self._correction.cost
        is_same_rule = isinstance(self.adaptor.kernel, NutsKernel) and not state.adaptation.normal.rotates.any()
        return 2 if is_cheap and is_same_rule else 1

    def _log_uniforms(self, first: int, length: int) -> np.ndarray:
        """The log uniforms of the accept step. They go by seed, chain and transition, so running ahead alters none."""
        columns = []
        for number in range(first, first + length):
            seed = np.random.SeedSequence(self.adaptor.seed, spawn_key=(_ACCEPTANCE, number))
            columns.append(-np.random.default_rng(seed).exponential(size=self.adaptor.chains))
        return np.column_stack(columns)

    def adapt(self, state: HamiltonianState, transitions: int) -> HamiltonianState:
        adapted = super().adapt(state, transitions)
        if transitions == self.warmup(adapted):
            self._judge(state)
        return adapted

    def _judge(self, state: HamiltonianState) -> None:
        """Raise `HandOver` unless the surrogate suits the last draws of warm-up.

        The correction must find no fault in their weights, each chain's exact density must be finite, and the program
        must agree with the model as written. If the weights fail and the draws lie far from the surrogate's centre,
        the error is a `TryAgain`, with a surrogate about their mean. That is allowed once.
        """
        positions = np.concatenate([state.adaptation.window.positions, state.point.position[:, None]], axis=1)
        features = self.compiled.record(positions, state.adaptation.centring).features
        features = features.reshape(-1, features.shape[-1])
        centre = features.mean(0)
        thinned = features[:: math.ceil(len(features) / _JUDGED)]
        _, fault = self._correction.judged(thinned, centre)
        if fault:
            stored = self._correction.stored
            gap = centre - stored["centre"]
            if not stored["is_recentred"] and gap @ stored["information"] @ gap > _SHIFT**2:
                raise TryAgain(fault, partial(_built, self._request, centre))
            raise HandOver(fault)
        if not np.isfinite(self._current_log_weights(state)).all():
            raise HandOver("it allows values that the model does not")
        if wrong := check_program(self.compiled, state.point.position):
            raise HandOver(f"it differs from the model as written: {wrong}")

    def stored(self, state: HamiltonianState) -> NamedArrays:
        """The state by name. `log_density` is the exact one, and the surrogate's own is under `surrogate/`."""
        arrays = super().stored(state)
        own = {**self._correction.stored, "log_density": arrays["log_density"]}
        exact = {"log_density": arrays["log_density"] + self._current_log_weights(state)}
        return arrays | exact | {f"surrogate/{name}": array for name, array in own.items()}

    def restored(self, arrays: Mapping[str, np.ndarray]) -> HamiltonianState:
        return super().restored({**arrays, "log_density": arrays["surrogate/log_density"]})

    def recomputed(self, arrays: Mapping[str, np.ndarray]) -> NamedArrays:
        log_weights = self._log_weights(arrays["position"], schema.centring_of(arrays, self.target))
        return {"log_density": super().recomputed(arrays)["log_density"] + log_weights}

    def attributes(self, state: HamiltonianState, statistics: NamedArrays, is_whole: bool) -> Attributes:
        is_accepted = statistics["surrogate_accepted"]
        rate = float(is_accepted.mean()) if is_accepted.size else np.nan
        return super().attributes(state, statistics, is_whole) | {"surrogate_acceptance": rate}


def _with_exact_density(moves: Moves, lp: np.ndarray, is_accepted: np.ndarray) -> Moves:
    return moves._replace(statistics=moves.statistics | {"lp": lp, "surrogate_accepted": is_accepted})


def _combined(info: Info) -> Info:
    """The statistics of each proposal, from those of its transitions along the last axis."""
    largest = jax.tree.map(lambda part: part.max(-1), info)
    return largest._replace(
        energy=info.energy[..., -1], acceptance_rate=info.acceptance_rate.mean(-1), n_steps=info.n_steps.sum(-1)
    )
