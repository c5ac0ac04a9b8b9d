"""The arguments of `sample`, checked."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from numbers import Real

from ppl._trees import Selection
from ppl._utils.errors import ModelError, brief, warn, whole_number
from ppl._utils.memory import require_memory
from ppl.inference._adaptation.adaptor import Adaptor
from ppl.inference._adaptation.earlier_fit import EarlierFit
from ppl.inference._adaptation.mass_matrix import MASS_MATRICES
from ppl.inference._adaptation.starts import Init
from ppl.inference._adaptation.windows import DEFAULT_WARMUP, MIN_WARMUP
from ppl.inference._compiled import CompiledTarget
from ppl.inference._samplers import Sampler

MAX_TRANSITIONS = 2_000_000_000  # they are counted in 32 bits


@dataclass
class Settings:
    """The arguments of `sample` that say how to run, under the same names. Making it refuses those that are wrong."""

    sampler: Sampler
    draws: int
    warmup: int | None
    chains: int
    init: Init
    progress: bool | str
    thin: int
    keep: str | Sequence[str] | None
    save_warmup: bool
    min_ess: float | None
    executor: Executor | None
    rescue: bool
    rewrite: bool
    diagnose: Selection
    is_automatic: bool  # whether the user named no sampler, so that Gibbs may take the place of NUTS

    def __post_init__(self) -> None:
        if not isinstance(self.sampler, Sampler):
            raise ModelError(
                f"sampler must be ppl.NUTS(), ppl.HMC(), ppl.ChEES() or ppl.Gibbs(), not {brief(self.sampler)}; "
                "the other arguments of sample go by name, as in draws=1000"
            )
        self.draws = whole_number("draws", self.draws, 1)
        self.chains = whole_number("chains", self.chains, 1)
        if self.warmup is not None:
            self.warmup = whole_number("warmup", self.warmup, 0)
        self.thin = whole_number("thin", self.thin, 1)
        if self.thin > self.draws:
            raise ModelError(f"thin={self.thin} would store none of draws={self.draws}; lower thin or raise draws")
        if self.min_ess is not None and not (isinstance(self.min_ess, Real) and 0 < self.min_ess < math.inf):
            raise ModelError(f"min_ess must be a positive number, not {self.min_ess!r}")
        if self.progress not in ("auto", True, False):
            raise ModelError(f'progress must be "auto", True or False, not {self.progress!r}')
        for name in "save_warmup", "rescue", "rewrite":
            flag = getattr(self, name)
            if flag not in (True, False):
                raise ModelError(f"{name} must be True or False, not {flag!r}")
        if self.executor is not None and not isinstance(self.executor, Executor):
            raise ModelError(
                f"executor must be a concurrent.futures.Executor, not {self.executor!r}; "
                "with Dask, pass client.get_executor()"
            )
        self._check_init()

    @property
    def planned_warmup(self) -> int:
        """The length of warm-up, unless the chains settle early or late."""
        return DEFAULT_WARMUP if self.warmup is None else self.warmup

    def _check_init(self) -> None:
        if self.init is None or isinstance(self.init, Mapping | EarlierFit):
            return
        if not (isinstance(self.init, list | tuple) and all(isinstance(each, Mapping) for each in self.init)):
            raise ModelError(f"init must be a fit, a dict of values by name or a list of them, not {self.init!r}")
        if len(self.init) != self.chains:
            raise ModelError(
                f"init has {len(self.init)} entries for {self.chains} chains; give one for each, or a single dict"
            )

    def check_size(self, dim: int) -> None:
        """Refuse a run whose working arrays could not be held, before any is made."""
        is_dense = self.sampler.metric == "dense"
        # A rough count of vectors of 8 × dim bytes: some that the chains share, each chain's own, and four matrices.
        vectors = 50 + 20 * self.chains + (4 * dim if is_dense else 0)
        require_memory(
            8 * dim * vectors,
            f"{self.chains:,} chains in {dim:,} dimensions",
            'use metric="auto"' if is_dense else "check the shape of each parameter, or use fewer chains",
        )

    def check_length(self) -> None:
        """Refuse a run whose transitions could not be counted."""
        if self.planned_warmup + self.draws > MAX_TRANSITIONS:
            raise ModelError(
                f"warmup={self.warmup} and draws={self.draws} are more than the {MAX_TRANSITIONS:,} transitions that "
                "a chain can make; lower them, and use more chains for more draws"
            )

    def adaptor(self, sampler: Sampler, target: CompiledTarget, seed: int) -> Adaptor:
        """The object that runs a Hamiltonian sampler's warm-up. It warns if that is too short to tune the step size."""
        if self.planned_warmup < MIN_WARMUP and sampler.step_size is None:
            warn(
                f"warmup={self.warmup} is too short to tune the step size; use at least {MIN_WARMUP}, or fix step_size"
            )
        mass_matrix = MASS_MATRICES[sampler.metric]
        # With rotation, steps follow a fitted normal exactly. That saves gradients but takes longer to compile, so
        # "auto" allows it only where gradients are expensive.
        wants_rotation = target.is_dear if sampler.rotate == "auto" else sampler.rotate
        return Adaptor(
            target=target,
            kernel=sampler._kernel,
            mass_matrix=mass_matrix,
            chains=self.chains,
            warmup=self.warmup,
            seed=seed,
            init=self.init,
            target_accept=sampler.target_accept,
            step_size=sampler.step_size,
            floor=sampler.floor,
            refine=sampler.refine,
            rescue=self.rescue,
            may_rotate=bool(wants_rotation) and mass_matrix.adapts and sampler.step_size is None,
            may_leave_tree=self.is_automatic,  # whether a fixed trajectory length may replace NUTS
        )
