"""The settings that a user gives each sampler, and the kernel that they stand for."""

import math
from dataclasses import dataclass
from numbers import Real

from ppl._utils.errors import ModelError, whole_number
from ppl.ad import Backend
from ppl.ad._selection import resolve
from ppl.inference._adaptation.mass_matrix import MASS_MATRICES
from ppl.inference._kernels.chees import CheesKernel
from ppl.inference._kernels.hmc import FixedSteps, JitteredLength
from ppl.inference._kernels.kernel import Kernel
from ppl.inference._kernels.nuts import NutsKernel

_MAX_DEPTH = 24  # 16 million steps a draw; more would look like a hang, and soon overflow a 32-bit count


class Sampler:
    """The settings that every sampler has. Subclasses are frozen dataclasses, whose fields are those that it offers."""

    target_accept: float = 0.8  # as in Stan
    metric: str = "auto"
    step_size: float | None = None
    ad: Backend | str | None = None
    floor: bool = True
    refine: bool | str = False
    rotate: bool | str = False
    _in_lockstep = False  # whether its chains must all take the same steps

    @property
    def _kernel(self) -> Kernel:
        """The transition that these settings stand for."""
        raise NotImplementedError

    def __post_init__(self) -> None:
        name = type(self).__name__
        if not (isinstance(self.target_accept, Real) and 0 < self.target_accept < 1):
            raise ModelError(f"{name}: target_accept must lie between 0 and 1, not {self.target_accept!r}")
        if not isinstance(self.metric, str) or self.metric not in MASS_MATRICES:
            kinds = ", ".join(map(repr, MASS_MATRICES))
            raise ModelError(f"{name}: metric must be one of {kinds}, not {self.metric!r}")
        if self.floor not in (True, False):
            raise ModelError(f"{name}: floor must be True or False, not {self.floor!r}")
        for option, value in ("refine", self.refine), ("rotate", self.rotate):
            if value not in ("auto", True, False):
                raise ModelError(f'{name}: {option} must be "auto", True or False, not {value!r}')
            if not isinstance(value, bool | str):  # such as NumPy's True, which `is True` would miss
                object.__setattr__(self, option, bool(value))
        _check_length(f"{name}: step_size", self.step_size)
        resolve(self.ad)  # which refuses an unknown backend


def _check_length(name: str, value: object) -> None:
    """Refuse a step size or a trajectory's length that is neither None nor a positive number."""
    is_positive = isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) < math.inf
    if value is not None and not is_positive:
        raise ModelError(f"{name} must be a positive number, or None to have it chosen, not {value!r}")


@dataclass(frozen=True, kw_only=True)
class NUTS(Sampler):
    """The No-U-Turn sampler. A trajectory doubles until it turns back.

    Args:
        target_accept: the mean acceptance that warm-up tunes the step size towards.
        metric: the mass matrix: "auto", "unit", "diag", "low_rank" or "dense".
        step_size: one to use as it is, untuned.
        ad: the gradient backend.
        max_depth: a trajectory has at most 2 to this power states.
        floor: whether warm-up may set a least length for trajectories, which textbook NUTS has not.
        refine: whether a step is split where the curvature needs that; "auto" does so if warm-up finds divergences.
        rotate: whether steps may follow the normal that warm-up has fitted exactly, where warm-up finds that safe.
            "auto" allows it if the gradient is dear enough for that to save time.

    Example:
        >>> ppl.sample(coin([1, 0, 1]), ppl.NUTS(target_accept=0.9), progress=False).posterior.attrs["sampler"]
        'NUTS'
    """

    target_accept: float = 0.8
    max_depth: int = 10
    metric: str = "auto"
    step_size: float | None = None
    ad: Backend | str | None = None
    floor: bool = True
    refine: bool | str = "auto"
    rotate: bool | str = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        if whole_number("NUTS: max_depth", self.max_depth, 1) > _MAX_DEPTH:
            raise ModelError(
                f"NUTS: max_depth must be at most {_MAX_DEPTH}, or 16 million steps a draw, not {self.max_depth}"
            )

    @property
    def _kernel(self) -> Kernel:
        return NutsKernel(int(self.max_depth))


@dataclass(frozen=True, kw_only=True)
class HMC(Sampler):
    """Hamiltonian Monte Carlo with a trajectory of a chosen length.

    Args:
        num_steps: the steps of a trajectory. A tuned step size is jittered by ±20%, so that no direction is periodic.
        trajectory_length: a length in standard deviations, in place of `num_steps`. It is jittered by ±50%. The
            default suits the widest direction.
        target_accept: the mean acceptance that warm-up tunes the step size towards.
        metric: the mass matrix: "auto", "unit", "diag", "low_rank" or "dense".
        step_size: one to use as it is, untuned.
        ad: the gradient backend.
        rotate: as for `NUTS`.

    Example:
        >>> ppl.HMC(num_steps=8).num_steps
        8
    """

    num_steps: int | None = None
    trajectory_length: float | None = None
    target_accept: float = 0.8
    metric: str = "auto"
    step_size: float | None = None
    ad: Backend | str | None = None
    rotate: bool | str = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_length("HMC: trajectory_length", self.trajectory_length)
        if self.num_steps is not None:
            if whole_number("HMC: num_steps", self.num_steps, 1) > 2**_MAX_DEPTH:
                raise ModelError(f"HMC: num_steps must be at most {2**_MAX_DEPTH:,}, not {self.num_steps}")
            if self.trajectory_length is not None:
                raise ModelError("HMC: give num_steps or trajectory_length, not both")

    @property
    def _kernel(self) -> Kernel:
        if self.num_steps is not None:
            return FixedSteps(int(self.num_steps), jitter=0.2 if self.step_size is None else 0.0)
        return JitteredLength(None if self.trajectory_length is None else float(self.trajectory_length))


@dataclass(frozen=True, kw_only=True)
class ChEES(Sampler):
    """HMC for hundreds or thousands of chains, which all take the same steps.

    Args:
        metric, ad, rotate: as for `NUTS`.

    Example:
        >>> ppl.ChEES(metric="diag")
        ChEES(metric='diag', ad=None, rotate='auto')
    """

    metric: str = "auto"
    ad: Backend | str | None = None
    rotate: bool | str = "auto"

    _in_lockstep = True
    target_accept = 0.651  # of the harmonic mean over chains, as in Hoffman, Radul and Sountsov (2021)

    @property
    def _kernel(self) -> Kernel:
        return CheesKernel()


@dataclass(frozen=True)
class Gibbs(Sampler):
    """Collapsed Gibbs sampling, for a linear mixed model. Any other model is refused.

    It hands over to NUTS if warm-up finds that it mixes slowly, or that its sums of squares would lose too many digits.

    Example:
        >>> @ppl.model
        ... def rooms(room, y):
        ...     level = ppl.param("level", dist.Normal(0, ppl.param("spread", dist.HalfNormal(1))), shape=2)
        ...     ppl.observe("y", dist.Normal(level[np.array(room)], 1), y)
        >>> ppl.sample(rooms([0, 0, 1], [0.3, 0.5, -1]), ppl.Gibbs(), seed=1, progress=False).posterior.attrs["sampler"]
        'Gibbs'
    """
