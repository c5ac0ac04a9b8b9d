"""Take chains of the Gibbs sampler through warm-up and sampling, and judge in warm-up whether it suits the model."""

import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl._graph import host
from ppl._graph.callbacks import running_model
from ppl._graph.graph import trace
from ppl._target import Centring
from ppl._utils.arrays import PyTree, row, with_row
from ppl._utils.threads import cores, side_by_side
from ppl.inference._adaptation.starts import Init, start_generator, start_groups
from ppl.inference._compiled import CompiledTarget
from ppl.inference._gibbs.sweep import GibbsChain, GibbsDraw, Plan, Sweep
from ppl.inference._packing import Packing
from ppl.inference._placement import Placement
from ppl.inference._programs import compile_once
from ppl.inference._runtime.block import Noise
from ppl.inference._runtime.draws import Draws
from ppl.inference._runtime.remote import Remote
from ppl.inference._runtime.run import Arrays, HandOver, Run, Status
from ppl.inference._runtime.workers import Job, Threads
from ppl.inference._verification import Figures, disagreement

WARMUP = 120
_STATISTICS = {"lp": float, "diverging": bool}
_PAGE_NUMBERS, _MAX_PAGE = 2**18, 128
_BLOCK_SECONDS = 0.5
_GAINS = 0.2, 0.05  # of the windows' widths, in the first third of warm-up and in the rest
_CORRELATION = 0.7  # the most that is wanted between one draw and the next
_MAX_SWEEPS = 16  # for a draw; beyond that NUTS does better
_SLOW_FOR_NUTS = 4  # how much dearer than usual NUTS is taken to be, on a model that needs several sweeps
_COUPLED_SWEEPS, _LEAST_JUDGED = 8, 20
_LEAST_PIVOT = 1e-11


class _State(NamedTuple):
    transitions: int
    chains: np.ndarray  # packed
    position: np.ndarray  # in the model's own coordinates
    log_density: np.ndarray
    thetas: np.ndarray  # of warm-up so far, by chain and sweep
    sweeps: int  # for each draw after warm-up


class Sweeps:
    """The compiled program "do n sweeps", and the workers that run it. It starts to compile when it is made."""

    def __init__(self, plan: Plan, placement: Placement, seed: int, executor: Executor | None) -> None:
        self.plan, self.seed = plan, seed
        theta, dim = np.zeros(len(plan.design.prior.scale_reads)), len(plan.design.prior.degrees)
        self.chains, self._draws = (
            Packing(plan.start(np.zeros(dim))),
            Packing(GibbsDraw(np.zeros(dim), np.zeros(()), np.zeros(()), theta)),
        )
        self.capacity = int(np.clip(_PAGE_NUMBERS // plan.normals, 1, _MAX_PAGE))
        noise = Noise(*(np.empty((1, self.capacity, width)) for width in (plan.normals, plan.uniforms + 1)))
        examples = placement.shared_types((np.empty(3), np.empty((1, self.chains.size)), noise, np.int32(0)))
        graph, constants = trace(self._block, *examples[:3], inline=()).lifted()
        data = jax.device_put(list(constants), placement.shared)

        def program(data: PyTree, control: Array, chains: Array, noise: Noise, _count: Array) -> Any:
            return graph(data, control, chains, noise)

        self._workers: Threads | Remote
        self.compiling = None
        if executor is not None:
            self._workers = Remote(executor, program, data, examples, placement)
            return
        key = object() if graph.has_user_rules else graph.key
        arguments = placement.shared_types(data), *examples
        self.compiling = compiling = compile_once("gibbs", key, program, arguments, placement.on_cpu, one_thread=True)
        threads = min(placement.chains, cores())
        self._workers = Threads(lambda *arguments: compiling.result()(*arguments), data, examples[2], threads)

    def _block(self, control: Array, chains: Array, noise: Noise) -> tuple[Array, Array]:
        start, length, gain = control[0].astype(np.int32), control[1].astype(np.int32), control[2]

        def sweep(index: Array, state: tuple[GibbsChain, Array]) -> tuple[GibbsChain, Array]:
            normals, uniforms = (row(page[0], start + index) for page in noise)
            chain, draw = Sweep(self.plan, state[0], normals, uniforms, gain).run()
            return chain, with_row(state[1], index, self._draws.pack(draw, xp=jnp))

        empty = lax.empty((self.capacity, self._draws.size), float)
        chain, rows = lax.fori_loop(np.int32(0), length, sweep, (self.chains.unpack(chains[0]), empty))
        return self.chains.pack(chain, xp=jnp)[None], rows[None]

    def __call__(
        self, chains: np.ndarray, first: int, count: int, every: int, gain: float
    ) -> tuple[np.ndarray, GibbsDraw]:
        """The chains after `count` sweeps, of which the first has this number; and the last draw of each `every`."""
        done, pages = 0, []
        while done < count:
            start = (first + done) % self.capacity
            length = min(count - done, self.capacity - start)
            job = Job(
                self.seed,
                first + done,
                length,
                np.array([start, length, gain], float),
                range(len(chains)),
                chains,
                False,
            )
            with running_model():
                results = self._workers.map([job.part(slice(n, n + 1)) for n in job.numbers], 1e6, lambda: None)
            chains = np.concatenate([chain for chain, _ in results])
            pages.append([rows[0, (-done - 1) % every :: every] for _, rows in results])
            done += length
        table = np.empty((len(chains), count // every, self._draws.size))
        for rows, parts in zip(table, zip(*pages, strict=True), strict=True):
            np.concatenate(parts, out=rows)
        return chains, self._draws.unpack(table, typed=False)

    def close(self) -> None:
        self._workers.close()


class GibbsRun(Run):
    """`target` is the model in its own coordinates. It records the draws, and checks them."""

    statistics = _STATISTICS

    def __init__(
        self,
        sweeps: Sweeps,
        target: CompiledTarget,
        draws: Draws,
        warmup: int,
        init: Init,
        affordable: float,
        judge: Callable[[np.ndarray], None],
    ) -> None:
        """`affordable` sweeps are worth a draw of NUTS. `judge` may hand over, by the positions after warm-up."""
        self._judge = judge
        started = time.perf_counter()
        self._sweeps, self.target, self.draws, self._warmup = sweeps, target, draws, warmup
        self._most_sweeps = min(_MAX_SWEEPS, _SLOW_FOR_NUTS * affordable)
        self._seconds_per_sweep = _BLOCK_SECONDS / 10
        starts = self._starts(init)
        model = sweeps.plan.design.prior
        is_theta = np.isnan(model.degrees)
        points = model.heavy_tailed_noise(starts) if init else np.where(is_theta, starts, 0)
        chains = np.stack([sweeps.chains.pack(sweeps.plan.start(x)) for x in points])
        self._state = _State(0, chains, starts, np.zeros(len(starts)), np.zeros((len(starts), 0, is_theta.sum())), 1)
        self.compile_time = time.perf_counter() - started

    def _starts(self, init: Init) -> np.ndarray:
        """The first that NUTS would try, in the model's own coordinates."""
        target, count = self.target.target, self.target.placement.chains
        groups = start_groups(count, init)
        low, high = target.start_box
        inits = [init] * count if init is None or isinstance(init, Mapping) else init
        placers = {id(each): target.placer(each) if each else np.asarray for each in {id(i): i for i in inits}.values()}
        starts = [
            placers[id(each)](start_generator(self._sweeps.seed, int(group)).uniform(low, high, self.target.dim))
            for group, each in zip(range(count) if groups is None else groups, inits, strict=True)
        ]
        return np.stack(starts)

    @property
    def status(self) -> Status:
        return Status(self._state.transitions, np.zeros(len(self._state.chains), int), None)

    @property
    def warmup(self) -> int:
        return self._warmup

    @property
    def positions(self) -> tuple[np.ndarray, Centring]:
        return self._state.position, ()

    def advance(self, stop: int) -> None:
        started = time.perf_counter()
        if self._sweeps.compiling and not self._sweeps.compiling.done():
            self._sweeps.compiling.result()
            self.compile_time += time.perf_counter() - started
        state, warmup, started = self._state, self._warmup, time.perf_counter()
        first = state.transitions
        end, gain = (
            (warmup // 3, _GAINS[0]) if first < warmup // 3 else (warmup, _GAINS[1]) if first < warmup else (stop, 0.0)
        )
        affordable = min(_BLOCK_SECONDS / (self._seconds_per_sweep * state.sweeps), 4 * self._sweeps.capacity)
        length = int(np.clip(affordable, 1, end - first))
        number = first + max(first - warmup, 0) * (state.sweeps - 1)
        chains, draws = self._sweeps(state.chains, number, length * state.sweeps, state.sweeps, gain)
        self._seconds_per_sweep = (time.perf_counter() - started) / (length * state.sweeps)
        if not np.isfinite(draws.log_density).all() or (
            first >= warmup // 3 and draws.least_pivot.min() < _LEAST_PIVOT
        ):
            raise HandOver("its normal equations are too ill-conditioned, or its density is not finite")
        thetas = np.concatenate([state.thetas, draws.theta], 1) if first < warmup else state.thetas
        last = np.array(draws.position[:, -1]), np.array(draws.log_density[:, -1])
        state = _State(first + length, chains, *last, thetas, state.sweeps)
        if state.transitions == warmup or not (first or warmup):
            self._check(state)
            self._judge(state.position)
            state = state._replace(sweeps=self._sweeps_for_a_draw(state))
        if (kept := self.draws.stored_among(first, length)) is not None:
            list(side_by_side.map(partial(self._store, int(self.draws.rows(first)), draws, kept), range(len(chains))))
        self._state = state

    def _store(self, start: int, draws: GibbsDraw, kept: slice, chain: int) -> None:
        lp, values = (
            draws.log_density[chain, None, kept],
            self.target.record(draws.position[chain, None, kept], ()).values,
        )
        statistics = {"lp": lp, "diverging": np.zeros(lp.shape, bool)}
        self.draws.write(start, {"values": values, "statistics": statistics}, slice(chain, chain + 1))

    def _check(self, state: _State) -> None:
        """Compare a draw's density, which came from cross-products, and its values with the model as written."""
        x, as_written = state.position[0], self.target.target.as_written
        assert as_written is not None

        def expected(apply: host.Apply) -> Figures:
            return as_written(x, (), apply).figures()

        found = self.target.record(x, ()).values | {"the log density": state.log_density[0]}
        if wrong := disagreement(found, expected, self.target.placement.dtype):
            self.target.target.require_steady()
            raise HandOver(f"its cross-products lose too many digits: {wrong}")

    def _sweeps_for_a_draw(self, state: _State) -> int:
        """Enough that neither the hyperparameters nor the slowest direction of the effects stay correlated."""
        thetas = state.thetas[:, self._warmup // 3 :]
        if thetas.shape[1] < _LEAST_JUDGED:
            return 1
        deviations = thetas - thetas.mean((0, 1))
        with np.errstate(invalid="ignore"):
            correlations = 1 - np.mean(np.diff(deviations, axis=1) ** 2, (0, 1)) / (2 * np.mean(deviations**2, (0, 1)))
        rate = max(np.nan_to_num(correlations, nan=1).max(initial=0), self._contraction(state))
        if rate**self._most_sweeps > _CORRELATION:
            raise HandOver(f"it mixes slowly here: one sweep keeps {min(rate, 1):.1%} of the last")
        return 1 if rate <= _CORRELATION else math.ceil(math.log(_CORRELATION) / math.log(rate))

    def _contraction(self, state: _State) -> float:
        """How quickly two copies of a chain meet, under the same noise and fixed hyperparameters.

        The effects then follow a linear recursion, and this is the power method for its slowest direction. In a design
        of barely connected parts that direction can hide within every single effect's own spread.
        """
        chain = self._sweeps.chains.unpack(state.chains[0])
        if len(chain.effects) < 2:
            return 0.0
        generator, chain = np.random.default_rng(0), chain._replace(widths=0 * chain.widths)
        shaken = [
            each + abs(each).mean(-1, keepdims=True) * generator.normal(size=each.shape) for each in chain.effects
        ]
        copies, distances = [chain, chain._replace(effects=shaken)], []
        for first in range(0, 3 * _COUPLED_SWEEPS, _COUPLED_SWEEPS):
            packed = (
                self._sweeps(self._sweeps.chains.pack(each)[None], first, _COUPLED_SWEEPS, 1, 0)[0] for each in copies
            )
            copies = [self._sweeps.chains.unpack(each[0]) for each in packed]
            pairs = zip(copies[0].effects, copies[1].effects, strict=True)
            distances.append(
                max(np.max(abs(one - other).mean(-1) / (abs(one).mean(-1) + 1e-300)) for one, other in pairs)
            )
            if distances[-1] < 1e-5:
                return 0.0
        return float((distances[-1] / distances[-2]) ** (1 / _COUPLED_SWEEPS))

    def stored(self) -> Arrays:
        state = self._state
        chains = self._sweeps.chains.unpack(state.chains)._asdict()
        chains |= {f"effects/{number}": effects for number, effects in enumerate(chains.pop("effects"))}
        gibbs = chains | {"warmup_thetas": state.thetas, "sweeps": np.array(state.sweeps)}
        on_host = self.target.target.on_host
        assert on_host is not None
        common = {
            "transitions": np.array(state.transitions),
            "position": state.position,
            # That of the cross-products is not checked until the end of warm-up.
            "log_density": on_host(state.position[0], (), host.apply)[None],
        }
        return common | {f"gibbs/{name}": array for name, array in gibbs.items()} | self.numbers(common)

    def resume(self, arrays: Mapping[str, np.ndarray]) -> None:
        effects = [arrays[f"gibbs/effects/{number}"] for number in range(len(self._sweeps.plan.design.trees))]
        parts = [arrays[f"gibbs/{name}"] for name in GibbsChain._fields[:-1]]
        self._state = _State(
            transitions=int(arrays["transitions"]),
            chains=self._sweeps.chains.pack((parts, effects), (len(arrays["position"]),)),
            position=arrays["position"],
            log_density=arrays["log_density"],
            thetas=arrays["gibbs/warmup_thetas"],
            sweeps=int(arrays["gibbs/sweeps"]),
        )

    def numbers(self, arrays: Mapping[str, np.ndarray]) -> Arrays:
        return {f"values/{name}": value for name, value in self.target.record(arrays["position"], ()).values.items()}

    def attributes(self, is_whole: bool) -> dict[str, Any]:
        return {
            "sweeps": self._state.sweeps,
            "gradient_evaluations": 0,
            "shortcuts": "cross-products",
            "rewritten_rows": "{}",
        }

    def close(self) -> None:
        self._sweeps.close()
