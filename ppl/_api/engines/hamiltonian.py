"""The Hamiltonian engine: NUTS, HMC or ChEES on the gradient of any model.

An offer is an engine's estimated seconds on one placement, which is the devices and the precision of a run. A target is
the model as a log density of one flat vector, and a form says in which coordinates and with which rewrites. A centring
says how far each hierarchical parameter is centred. A kernel is the rule of one transition, a block is the transitions
of one compiled call, and a window is a stretch of warm-up at whose end the tuning is refitted. Coordinates rotate if
steps follow a fitted normal exactly along them. `compiled.split` is None if the model runs in Python.
"""

import json
import time
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from typing import ClassVar

import jax
import numpy as np

from ppl._api.engines.request import Offer, Request
from ppl._rewrites.target import Form
from ppl._target import Centring, Point, Target
from ppl._utils.errors import ModelError, SamplingError
from ppl.ad._selection import is_safe
from ppl.inference import NUTS, Gibbs
from ppl.inference._adaptation.adaptor import Adaptor
from ppl.inference._adaptation.first_state import first_state
from ppl.inference._adaptation.state import Adaptation, HamiltonianState
from ppl.inference._adaptation.windows import NEAR_DIVERGENCE, NO_LIMIT, Window
from ppl.inference._compiled import MAX_SHARING, CompiledTarget
from ppl.inference._kernels.hamiltonian import MAX_ENERGY_ERROR
from ppl.inference._kernels.kernel import Info, Kernel
from ppl.inference._placement import Placement
from ppl.inference._prices import Work, nuts_seconds
from ppl.inference._runtime import schema
from ppl.inference._runtime.block import Block
from ppl.inference._runtime.engine import Attributes, Engine, Moves, NamedArrays
from ppl.inference._runtime.hamiltonian import Control, HamiltonianChain, HamiltonianDraw, HamiltonianTransition
from ppl.inference._runtime.program import BlockProgram, BlockTypes, HostLayout
from ppl.inference._runtime.sharing import sharing_passes
from ppl.inference._verification import check_rounding


def offer(request: Request, placement: Placement) -> Offer:
    """An offer for any model. It is priced by the model as written, which rewrites can only make cheaper."""
    seconds = nuts_seconds(request.source.work, request.source.dim, placement)
    return Offer(HamiltonianEngine.name, seconds, partial(_built, request))


def _built(request: Request) -> "HamiltonianEngine | None":
    """Build the engine. On an accelerator, return None if rewrites leave so little work that the CPU is quicker."""
    source = request.source
    form = exact_form(request)
    target = request.exact_targets.get(source.placement) or request.target(form)
    if target.rewritten and not (source.placement.on_cpu or request.resumed):
        work = Work.of(target.rewritten.graph, len(target.rewritten.parts))
        if source.cheapest_placement(work).on_cpu:
            return None
    return HamiltonianEngine(request, target, form)


def exact_form(request: Request) -> Form:
    """The form of the model with no surrogate. A resumed run tunes the centring of the same sites as before."""
    return Form(sites=request.saved.centred_sites if request.saved else None, rewrite=request.settings.rewrite)


class HamiltonianEngine(Engine[HamiltonianState]):
    """Chains that follow gradients. The `Adaptor` owns their warm-up, and may change their kernel in it."""

    name = "hamiltonian"
    statistics: ClassVar[Mapping[str, type]] = {
        "lp": float,
        "energy": float,
        "acceptance_rate": float,
        "step_size": float,
        "n_steps": int,
        "tree_depth": int,
        "diverging": bool,
        "reached_max_treedepth": bool,
    }
    adaptor: Adaptor

    def __init__(self, request: Request, target: Target, form: Form) -> None:
        sampler = request.settings.sampler
        super().__init__(NUTS() if isinstance(sampler, Gibbs) else sampler, target)
        self._request = request
        self._form = form
        self._programs: dict[Kernel, BlockProgram] = {}

    def init(self) -> HamiltonianState:
        with self.compiling():
            state = self._request.source.sound(self.target, self._form, self._start)
            self._program(state.adaptation).wait()
        return state

    def _start(self, compiled: CompiledTarget) -> tuple[np.ndarray, HamiltonianState]:
        """Adopt a compiled target, start to compile its sampler, and return the starting positions and first state.

        If that target then fails its check, this is called again with one that takes no shortcut.
        """
        request = self._request
        self.compiled = compiled
        self.target = compiled.target
        self.adaptor = request.settings.adaptor(self.sampler, compiled, request.seed)
        self._programs = {}
        self._program(self.adaptor.untuned())
        compiled.warm()
        started = time.perf_counter()
        state = first_state(self.adaptor)
        self.compile_time -= time.perf_counter() - started  # `init` counts this time too, but it is no compiling
        return state.point.position, state

    def step(self, state: HamiltonianState, first: int, most: int) -> tuple[HamiltonianState, Moves]:
        control = self._control(state.adaptation, self.adaptor.window_at(state.adaptation, first))
        chains, draws = self._program(state.adaptation)(control, self._chains(state), first, most)
        return self._after(state, first, chains, draws)

    def _after(
        self, state: HamiltonianState, first: int, chains: HamiltonianChain, draws: HamiltonianDraw
    ) -> tuple[HamiltonianState, Moves]:
        """The state that follows a block, and its moves.

        Raises `SamplingError` if a chain stands where its gradient is not finite, which only safe mode lets it do.
        """
        for chain in np.flatnonzero(~np.isfinite(chains.point.gradient).all(1)):
            fault = self.compiled.fault(chains.point.position[chain], state.adaptation.centring)
            raise SamplingError(f"safe mode stopped chain {chain}: {fault}")
        adaptation = state.adaptation._replace(step=chains.step, learnt=chains.learnt)
        adaptation = self.adaptor.observe(adaptation, first, draws.point, draws.info)
        evaluations = state.gradient_evaluations + int(draws.info.n_steps.sum())
        moves = Moves(draws.point.position, {"lp": draws.point.log_density, **draws.info._asdict()})
        return HamiltonianState(chains.point, adaptation, evaluations), moves

    def warmup(self, state: HamiltonianState) -> int:
        return self.adaptor.length(state.adaptation)

    def next_adaptation(self, state: HamiltonianState, transitions: int) -> int | None:
        window = self.adaptor.window_at(state.adaptation, transitions)
        return window.stop if window else None

    def adapt(self, state: HamiltonianState, transitions: int) -> HamiltonianState:
        window = self.adaptor.window_at(state.adaptation, transitions - 1)
        assert window is not None
        before = self.compiled.evaluations
        point, adaptation = self.adaptor.end_window(state.point, state.adaptation, window)
        evaluations = state.gradient_evaluations + self.compiled.evaluations - before
        with self.compiling():
            self._program(adaptation).wait()
        return HamiltonianState(point, adaptation, evaluations)

    def positions(self, state: HamiltonianState) -> np.ndarray:
        return state.point.position

    def centring(self, state: HamiltonianState) -> Centring:
        return state.adaptation.centring

    def step_sizes(self, state: HamiltonianState) -> np.ndarray:
        return np.asarray(state.adaptation.step.size)

    def stored(self, state: HamiltonianState) -> NamedArrays:
        return schema.arrays_of(state, self.target)

    def restored(self, arrays: Mapping[str, np.ndarray]) -> HamiltonianState:
        state = schema.state_of(arrays, self.target, self.adaptor.kernel.unlearnt())
        if state.adaptation.is_fixed_length and not self.adaptor.may_leave_tree:
            raise ModelError(
                "checkpoint: its run was begun with no sampler named, and has left NUTS for a fixed length; name no "
                "sampler to go on with it, or pass another path"
            )
        with self.compiling():
            self._program(state.adaptation).wait()
        return state

    def recomputed(self, arrays: Mapping[str, np.ndarray]) -> NamedArrays:
        centring = schema.centring_of(arrays, self.target)
        return {"log_density": self.compiled.evaluate(arrays["position"], centring).log_density}

    def attributes(self, state: HamiltonianState, statistics: NamedArrays, is_whole: bool) -> Attributes:
        """What the fit records of the run. After a whole run in float32, it also warns if rounding is too coarse."""
        compiled = self.compiled
        adaptation = state.adaptation
        found: Attributes = {
            "gradient_evaluations": state.gradient_evaluations,
            "shortcuts": ", ".join(compiled.split.optimisations if compiled.split else ()) or "none",
            "rewritten_rows": json.dumps(self.target.rewritten.notes if self.target.rewritten else {}),
        }
        if adaptation.is_fixed_length:
            found["sampler"] = "HMC"
        if is_whole and compiled.placement.dtype == np.float32:
            check_rounding(compiled, state.point.position, adaptation.scale, adaptation.centring)
        if is_whole and (lost := self.adaptor.lost_mode(adaptation)):
            found["lost_mode"] = json.dumps(lost._asdict())
        return found | self._warmup_choices(adaptation)

    def _warmup_choices(self, chosen: Adaptation) -> Attributes:
        """What warm-up chose, as text, numbers and JSON. The scales and the step size are medians over the chains."""

        def by_site(arrays: dict[str, np.ndarray]) -> str:
            return json.dumps({name: array.tolist() for name, array in arrays.items()}, separators=(",", ":"))

        coordinates = self.target.coordinates
        reparameteriser = self.target.reparameteriser
        scale = np.median(chosen.scale, 0)
        degrees = reparameteriser.degrees(chosen.centring) if reparameteriser else {}
        rescues = [
            {"transition": transition, "chain": chain, "source": source, "negligible": bool(is_negligible)}
            for transition, chain, source, is_negligible in chosen.rescues.tolist()
        ]
        return {
            "metric": chosen.correlation.kind if self.adaptor.mass_matrix.adapts else "unit",
            "metric_scales": by_site({name: coordinates.take(scale, name) for name in coordinates}),
            "step_size": float(np.median(chosen.step.size)),
            "target_accept": float(chosen.target_accept),
            "centring": by_site({name: degree.round(3) for name, degree in degrees.items()}),
            "trajectory_floor": float(chosen.floor.width),
            "rotating": float(chosen.normal.rotates.mean()),
            "rotation_refused": int(self.adaptor.may_rotate and not chosen.normal.rotates.any()),
            "refined": int(chosen.is_refined),
            "warmup_settled": int(chosen.has_settled),
            "rescues": json.dumps(rescues),
        }

    def _control(self, adaptation: Adaptation, window: Window | None) -> Control:
        """The settings of a block in this window of warm-up, or after the last."""
        adaptor = self.adaptor
        return Control(
            root=adaptor.root(adaptation.correlation),
            rotation=adaptor.rotation(adaptation),
            is_rotating=adaptation.normal.rotates.any(),
            centring=adaptation.centring,
            max_steps=np.int32(window.max_steps if window else NO_LIMIT),
            floor_width=np.float64(adaptation.floor.width),
            target_accept=np.float64(adaptation.target_accept),
            gain=np.float64(window.gain if window and adaptor.step_size is None else 0),
            is_warmup=np.bool_(window is not None),
            is_safe=np.bool_(is_safe()),
            max_energy_error=np.float64(NEAR_DIVERGENCE if window and window.heeds_divergences else MAX_ENERGY_ERROR),
        )

    @staticmethod
    def _chains(state: HamiltonianState) -> HamiltonianChain:
        tuning = state.adaptation
        return HamiltonianChain._make((state.point, tuning.scale, tuning.step, tuning.learnt))

    def _program(self, adaptation: Adaptation) -> BlockProgram:
        """The program of the kernel that warm-up has chosen. A new one starts to compile."""
        kernel = self.adaptor.kernel_of(adaptation)
        if kernel not in self._programs:
            self._programs[kernel] = self.resources.enter_context(closing(self._new_program(kernel)))
        return self._programs[kernel]

    def _new_program(self, kernel: Kernel) -> BlockProgram:
        """Start to make the program that runs blocks of this kernel.

        Its loop runs on the host if the model runs in Python, or if its rows are cut into parts that the cores can
        share. A model in Python is refused with vectorised chains or an executor.
        """
        compiled = self.compiled
        placement = compiled.placement
        executor = self._request.settings.executor
        has_open_loops = self.target.has_open_loops
        on_host = None
        if placement.vectorised:
            kernel = kernel.for_vectorised_chains()
        if compiled.split is None:
            if placement.vectorised or executor is not None:
                raise ModelError(
                    f"{compiled.backend!r} runs in Python, one chain at a time on this CPU, so it cannot be used with "
                    "ChEES, an accelerator or an executor; use jnp.where and a compiled backend"
                )
            on_host = HostLayout(Block.in_python, chains=1)
        elif compiled.has_parts and not (has_open_loops or placement.vectorised or executor):
            on_host = HostLayout(partial(sharing_passes, compiled, kernel), min(placement.chains, MAX_SHARING))
        transition = HamiltonianTransition(
            kernel, compiled.value_and_grad, is_compiled=compiled.split is not None, has_trust_region=has_open_loops
        )
        key = object()  # equal to no other, so that the program is not shared
        if compiled.split and not compiled.is_plain:
            key = kernel, has_open_loops, compiled.split.gradient.key
        seed = self._request.seed
        return BlockProgram(transition, key, compiled.data, self._types(kernel), placement, seed, executor, on_host)

    def _types(self, kernel: Kernel) -> BlockTypes:
        """The shapes and types of a block. The dynamics have the run's precision, but what adapts stays in float64."""
        typed = self.compiled.placement.typed
        untuned = self.adaptor.untuned()
        control = self._control(untuned, None)
        control = typed(control)._replace(target_accept=control.target_accept, gain=control.gain)
        vector = np.zeros(self.compiled.dim)
        scalar = np.zeros(())
        point = typed(Point(vector, vector, scalar))
        step, learnt = jax.tree.map(lambda by_chain: by_chain[0], (untuned.step, untuned.learnt))
        chain = HamiltonianChain(point, typed(vector), step, learnt)
        draw = HamiltonianDraw(point, Info._make([scalar] * len(Info._fields)))
        return BlockTypes(control, chain, draw, normals=len(vector), uniforms=kernel.uniforms)
