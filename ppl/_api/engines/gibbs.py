"""The Gibbs engine, for linear mixed models. It judges in warm-up whether it suits the model.

A sweep updates every unknown once: the effects by their normal equations, and the hyperparameters θ by slice sampling.
A window is the interval that a slice sampler starts from, and the gain is the rate at which warm-up tunes its width.
A placement is the devices and the precision of a run, and a price is the estimated seconds of a default fit.
A tree is a line of grouping factors, each nested in the next, whose effects are drawn together. A block is the sweeps
of one call of `step`. To hand over is to give the run up to another engine.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from ppl._api.engines.request import Offer, Request
from ppl._diagnostics.conflicts import far_from_their_priors
from ppl._graph import host
from ppl._graph.graph import trace
from ppl._graph.vectorising import safe_to_vectorise
from ppl._model import Model
from ppl._regression.normal_prior import NotMixed
from ppl._rewrites.mixed import mixed_model
from ppl._rewrites.target import Form
from ppl._target import Figures
from ppl._utils.arrays import PyTree
from ppl._utils.errors import ModelError
from ppl.ad import Reverse
from ppl.inference import Gibbs
from ppl.inference._adaptation.starts import first_tries, inits_by_chain
from ppl.inference._compiled import CompiledTarget
from ppl.inference._gibbs import costs
from ppl.inference._gibbs.design import design_of
from ppl.inference._gibbs.sweep import GibbsChain, GibbsDraw, Plan, Sweep
from ppl.inference._placement import Placement
from ppl.inference._prices import TRANSITIONS, Work, nuts_seconds
from ppl.inference._runtime.block import Noise, SingleMove
from ppl.inference._runtime.draws import DeviceTable
from ppl.inference._runtime.engine import Attributes, Engine, HandOver, Moves, NamedArrays
from ppl.inference._runtime.program import BlockProgram, BlockTypes
from ppl.inference._verification import disagreement

WARMUP = 120  # sweeps. The chains settle in about 20, and the rest tune the windows and judge the mixing
_EXTRA_SECONDS = 0.2  # the price of its longer compiling, which it repays from about 500 effects or 20,000 rows
_SWEEPS = TRANSITIONS / 2  # as many as match a default fit by NUTS, since a sweep is as good as two of its draws
_WAITS = 250  # the times in a sweep that an accelerator waits for a small kernel, as in slice sampling
_EARLY_GAIN = 0.2  # of the windows' widths, in the first third of warm-up
_LATE_GAIN = 0.05
_CORRELATION = 0.7  # the most that is wanted between one draw and the next: 4,000 draws are then worth 700
_MAX_SWEEPS = 16  # for a draw; beyond that NUTS does better
_SLOW_FOR_NUTS = 4  # how much dearer than usual NUTS is taken to be, on a model that needs several sweeps
_COUPLED_SWEEPS = 8  # between two looks at how far apart two copies of a chain are
_LEAST_JUDGED = 20  # sweeps; fewer say nothing of an autocorrelation
_LEAST_PIVOT = 1e-11  # of the normal equations, as a share of its diagonal entry, which leaves five digits


def offer(request: Request, placement: Placement, to_beat: float) -> Offer | None:
    """The price of Gibbs on this placement, or None if it should not be tried.

    There is an offer if the user asked for Gibbs, or named no sampler and resumes a run of Gibbs. With no sampler named
    there is also one for a mixed model that has a tree, if Gibbs is cheaper than NUTS and can honour `init`. Raises
    `ModelError` if Gibbs was asked for and the model is no linear mixed one.
    """
    settings = request.settings
    is_asked_for = isinstance(settings.sampler, Gibbs)
    is_required = is_asked_for or (settings.is_automatic and request.resumed == GibbsEngine.name)
    if not (is_required or _may_pay(request, to_beat)):
        return None
    try:
        plan = _plan(request, placement)
    except NotMixed as error:
        if is_asked_for:
            raise ModelError(f"Gibbs takes a linear mixed model, but {error}; use ppl.NUTS()") from None
        return None
    sweeps_per_nuts_draw = costs.sweeps_for_a_draw_of_nuts(plan, request.source.work.operations)  # at equal cost
    sweep = Work(costs.sweep_cost(plan), _WAITS)
    seconds = _EXTRA_SECONDS + sweep.seconds(placement, _SWEEPS)
    if not is_required:
        saving = (sweeps_per_nuts_draw - 1) * sweep.seconds(request.source.placements[0], _SWEEPS)
        names_with_a_start = [set(each) for each in inits_by_chain(settings.init, settings.chains)]
        is_cheaper = saving > _EXTRA_SECONDS and sweeps_per_nuts_draw > 1
        if not (plan.design.trees and is_cheaper and plan.design.prior.can_start_from(names_with_a_start)):
            return None
    build = partial(GibbsEngine, request, plan, math.inf if is_asked_for else sweeps_per_nuts_draw)
    return Offer(GibbsEngine.name, seconds, build, is_asked_for)


def _may_pay(request: Request, to_beat: float) -> bool:
    """Whether NUTS may be slow enough for Gibbs to repay its compiling. It is a quick test, with no look at the graph.

    With a normal outcome, least squares makes a gradient cost no more than a few products with a dense matrix.
    """
    source = request.source
    if request.resumed or not (request.settings.is_automatic and request.settings.rewrite and source.layout):
        return False
    has_normal = any(site.family in ("Normal", "LogNormal") for site in source.layout.of_kind("observe").values())
    by_least_squares = nuts_seconds(Work(5 * source.dim**2), source.dim, source.placements[0])
    return has_normal and min(to_beat, by_least_squares) > _EXTRA_SECONDS


def _plan(request: Request, placement: Placement) -> Plan:
    """The plan of a sweep, which is worked out once for all placements. Any other model raises `NotMixed`."""
    model = request.source.model
    layout = request.source.layout
    if not isinstance(model, Model) or layout is None:
        raise NotMixed("this is a LogDensity")
    if placement.dtype != np.float64 or placement.shards_rows:
        raise NotMixed("also float64, and its rows whole")
    if request.plan is None:
        with np.errstate(all="ignore"):
            request.plan = Plan(design_of(mixed_model(model._interpret, layout)))
    return request.plan


@dataclass(frozen=True)
class _TracedSweep(SingleMove):
    """A sweep whose large constants are the program's data. Its control is the gain of the windows."""

    graph: Callable[..., PyTree]

    def move(self, data: PyTree, control: Array, chain: GibbsChain, noise: Noise) -> tuple[GibbsChain, GibbsDraw]:
        return self.graph(data, control, chain, noise)


class GibbsState(NamedTuple):
    """The chains between two blocks."""

    chains: GibbsChain
    position: np.ndarray | DeviceTable  # in the model's own coordinates, by chain and transition of the last block
    log_density: np.ndarray
    thetas: np.ndarray  # the hyperparameters of warm-up so far, by chain and sweep
    sweeps: int  # for each draw after warm-up


class GibbsEngine(Engine[GibbsState]):
    """Moves the chains by sweeps. Its target, the model in its own coordinates, only records and checks the draws.

    `affordable` sweeps cost as much as a draw of NUTS. It is infinite if the user asked for Gibbs.
    """

    name = "gibbs"

    def __init__(self, request: Request, plan: Plan, affordable: float) -> None:
        self._request = request
        self._plan = plan
        self._most_sweeps = min(_MAX_SWEEPS, _SLOW_FOR_NUTS * affordable)
        self._warmup = WARMUP if request.settings.warmup is None else request.settings.warmup
        super().__init__(Gibbs(), request.target(Form(centring=None, rewrite=False)))

    def init(self) -> GibbsState:
        settings = self._request.settings
        prior = self._plan.design.prior
        with self.compiling():
            self._program = self.resources.enter_context(closing(self._new_program()))
            self.compiled = CompiledTarget(self.target.records_only(), Reverse(), self._request.source.placement)
            starts = first_tries(self.target, settings.chains, settings.init, self._request.seed)
            self.compiled.record(starts, ())  # which compiles beside the sweep
            self._program.wait()
        is_theta = np.isnan(prior.degrees)  # only an effect has degrees of freedom
        # The standardised effects start at 0. If the user gave `init`, those with Student-t priors keep their starts.
        points = prior.heavy_tailed_noise(starts) if settings.init else np.where(is_theta, starts, 0)
        chains = jax.tree.map(lambda *parts: np.stack(parts), *map(self._plan.start, points))
        no_thetas = np.zeros((settings.chains, 0, is_theta.sum()))
        return GibbsState(chains, starts[:, None], np.zeros(settings.chains), no_thetas, sweeps=1)

    def _new_program(self) -> BlockProgram:
        """Trace one sweep, and start to compile the program that runs blocks of it."""
        plan = self._plan
        request = self._request
        placement = request.source.placement
        position = np.zeros(request.source.dim)
        chain = plan.start(position)
        gain = np.zeros(())
        draw = GibbsDraw(position, np.zeros(()), np.zeros(()), chain.theta)
        types = BlockTypes(gain, chain, draw, plan.normals, plan.uniforms + 1)

        def sweep(gain: Array, chain: GibbsChain, noise: Noise) -> tuple[GibbsChain, GibbsDraw]:
            return Sweep(plan, chain, noise.normals, noise.uniforms, gain).run()

        noise = Noise._make(map(np.zeros, (types.normals, types.uniforms)))
        graph, constants = trace(sweep, gain, chain, noise, inline=()).lifted()
        data = jax.device_put(list(constants), placement.shared)
        transition = _TracedSweep(safe_to_vectorise(graph) if placement.vectorised else graph)
        key = object() if graph.has_user_rules else graph.key
        return BlockProgram(transition, key, data, types, placement, request.seed, request.settings.executor)

    def step(self, state: GibbsState, first: int, most: int) -> tuple[GibbsState, Moves]:
        """A block of draws, each of `state.sweeps` sweeps. It hands over if the arithmetic breaks down."""
        is_early = first < self._warmup // 3
        is_warmup = first < self._warmup
        gain = _EARLY_GAIN if is_early else _LATE_GAIN if is_warmup else 0.0
        if state.sweeps == 1:
            chains, draws = self._program(gain, state.chains, first, most)
        else:
            number = self._warmup + (first - self._warmup) * state.sweeps
            count = min(most, self._program.capacity) * state.sweeps
            chains, draws = self._program.exactly(gain, state.chains, number, count, every=state.sweeps)
        if not np.isfinite(draws.log_density).all() or (not is_early and draws.least_pivot.min() < _LEAST_PIVOT):
            raise HandOver("its normal equations are too ill-conditioned, or its density is not finite")
        thetas = np.concatenate([state.thetas, draws.theta], 1) if is_warmup else state.thetas
        state = GibbsState(chains, draws.position, draws.log_density[:, -1], thetas, state.sweeps)
        statistics = {"lp": draws.log_density, "diverging": np.zeros(draws.log_density.shape, bool)}
        return state, Moves(draws.position, statistics)

    def warmup(self, state: GibbsState) -> int:
        return self._warmup

    def next_adaptation(self, state: GibbsState, transitions: int) -> int | None:
        """The gain changes after a third of warm-up. With no warm-up, the first draw is judged in its place."""
        return next((stop for stop in (self._warmup // 3, max(self._warmup, 1)) if stop > transitions), None)

    def adapt(self, state: GibbsState, transitions: int) -> GibbsState:
        """At the end of warm-up, choose the sweeps for each draw, or hand over if Gibbs does not suit the model."""
        if transitions < self._warmup:
            return state
        self._check_digits(state)
        self._check_mode(state)
        return state._replace(sweeps=self._sweeps_for_a_draw(state))

    def positions(self, state: GibbsState) -> np.ndarray:
        return state.position.last() if isinstance(state.position, DeviceTable) else state.position[:, -1]

    def _check_digits(self, state: GibbsState) -> None:
        """Hand over if the first chain's log density or values differ from those of the model as written.

        A sweep works from cross-products of the data, which can lose digits.
        """
        x = self.positions(state)[0]
        as_written = self.target.as_written
        assert as_written is not None

        def expected(apply: host.Apply) -> Figures:
            return as_written(x, (), apply).figures()

        found = self.compiled.record(x, ()).values | {"the log density": state.log_density[0]}
        if wrong := disagreement(found, expected, self.compiled.placement.dtype):
            self.target.require_steady()
            raise HandOver(f"its cross-products lose too many digits: {wrong}")

    def _check_mode(self, state: GibbsState) -> None:
        """Hand over if a parameter stands far outside its prior, unless the user asked for Gibbs.

        That hints at a second mode, and from the same starts Gibbs and NUTS could end in different ones.
        """
        layout = self._request.source.layout
        assert layout is not None
        if not self._request.settings.is_automatic:
            return
        if far := far_from_their_priors(layout, self.target, self.positions(state), ()):
            raise HandOver(f"it took {far} far outside its prior, where NUTS may find another mode")

    def _sweeps_for_a_draw(self, state: GibbsState) -> int:
        """How many sweeps bring the autocorrelation of θ, and of the effects, down to `_CORRELATION`.

        It hands over if that is more than `_most_sweeps`. After a warm-up too short to tell, the answer is 1.
        """
        thetas = state.thetas[:, self._warmup // 3 :]
        if thetas.shape[1] < _LEAST_JUDGED:
            return 1
        variances = np.var(thetas, (0, 1))
        squared_jumps = np.mean(np.diff(thetas, axis=1) ** 2, (0, 1))
        with np.errstate(invalid="ignore"):
            correlations = np.nan_to_num(1 - squared_jumps / (2 * variances), nan=1)
        rate = max(correlations.max(initial=0), self._contraction(state))
        if rate**self._most_sweeps > _CORRELATION:
            raise HandOver(f"it mixes slowly here: one sweep keeps {min(rate, 1):.1%} of the last")
        return 1 if rate <= _CORRELATION else math.ceil(math.log(_CORRELATION) / math.log(rate))

    def _contraction(self, state: GibbsState) -> float:
        """The share of the distance between two copies of a chain that a sweep leaves, with the same noise and θ.

        The effects then follow a linear recursion, and this is the power method for its slowest direction. In a design
        of barely connected parts that direction can hide within every single effect's own spread.
        """
        chain = jax.tree.map(lambda part: part[:1], state.chains)
        if len(chain.effects) < 2:  # a lone tree is drawn afresh in each sweep
            return 0.0
        generator = np.random.default_rng(0)
        chain = chain._replace(widths=0 * chain.widths)  # which holds θ fixed
        shaken = [own + abs(own).mean(-1, keepdims=True) * generator.normal(size=own.shape) for own in chain.effects]
        copies = [chain, chain._replace(effects=shaken)]
        distances = []
        for first in range(0, 3 * _COUPLED_SWEEPS, _COUPLED_SWEEPS):
            copies = [self._program.exactly(0.0, copy, first, _COUPLED_SWEEPS)[0] for copy in copies]
            distances.append(max(map(_relative_distance, copies[0].effects, copies[1].effects)))
            if distances[-1] < 1e-5:  # the copies have met, and rounding would soon hide the rate
                return 0.0
        return float((distances[-1] / distances[-2]) ** (1 / _COUPLED_SWEEPS))

    def stored(self, state: GibbsState) -> NamedArrays:
        own = state.chains._asdict() | {"warmup_thetas": state.thetas, "sweeps": np.array(state.sweeps)}
        own |= {f"effects/{number}": effects for number, effects in enumerate(own.pop("effects"))}
        position = self.positions(state)
        assert self.target.on_host is not None
        # The density from the cross-products is not checked until the end of warm-up.
        log_density = self.target.on_host(position[0], (), host.apply)[None]
        return {"position": position, "log_density": log_density} | {f"gibbs/{name}": own[name] for name in own}

    def restored(self, arrays: Mapping[str, np.ndarray]) -> GibbsState:
        effects = [arrays[f"gibbs/effects/{number}"] for number in range(len(self._plan.design.trees))]
        others = {name: arrays[f"gibbs/{name}"] for name in GibbsChain._fields if name != "effects"}
        return GibbsState(
            chains=GibbsChain(**others, effects=effects),
            position=arrays["position"][:, None],
            log_density=arrays["log_density"],
            thetas=arrays["gibbs/warmup_thetas"],
            sweeps=int(arrays["gibbs/sweeps"]),
        )

    def attributes(self, state: GibbsState, statistics: NamedArrays, is_whole: bool) -> Attributes:
        return {
            "sweeps": state.sweeps,
            "gradient_evaluations": 0,
            "shortcuts": "cross-products",
            "rewritten_rows": "{}",
        }


def _relative_distance(one: np.ndarray, other: np.ndarray) -> float:
    """The mean difference between two tables of effects as a share of their size, in the column where it is most."""
    return float(np.max(abs(one - other).mean(-1) / (abs(one).mean(-1) + 1e-300)))
