"""What a sampler is: settings for the user, and a kernel for the compiled program."""

import math
from numbers import Real
from typing import Any, ClassVar, NamedTuple

import jax
from jax import Array, lax

from ppl._errors import ModelError
from ppl.ad import Backend
from ppl.ad._selection import resolve
from ppl.inference._hamiltonian import Phase, Point

METRICS = ("auto", "unit", "diag", "low_rank", "dense")


class Info(NamedTuple):
    """What a transition reports, under the names that ArviZ reads."""

    energy: Any
    acceptance_rate: Any
    step_size: Any
    n_steps: Any
    tree_depth: Any
    diverging: Any
    reached_max_treedepth: Any


class Setting(NamedTuple):
    """What a transition starts from, besides its point."""

    momentum: Array
    uniforms: Array
    step_size: Array
    max_steps: Array  # warm-up's limit, on top of the kernel's own
    slow_width: Array  # the whitened spread of a coordinate that warm-up found to mix slowly, or 0
    number: Array  # of the transition, which all chains share
    learnt: Any


class Kernel:
    """One transition, cut at its leapfrog steps: `begin`, then `departure` and `arrive` until done, then `finish`.

    The driver takes the steps, so a program holds the model once, and vectorised chains need not wait for
    each other. A trajectory is any pytree with a flag `done`. Subclasses are frozen dataclasses: two that
    are equal share compiled programs.
    """

    in_lockstep: ClassVar[bool] = False  # whether `learn` looks across chains, on the axis named "chains"

    @property
    def uniforms(self) -> int:
        """How many uniform numbers a transition uses."""
        raise NotImplementedError

    def scratch(self, point: Point) -> Any:
        """Working memory, whose contents need not outlive a transition."""
        return ()

    def begin(self, point: Point, setting: Setting) -> Any:
        raise NotImplementedError

    def departure(self, trajectory: Any) -> tuple[Phase, Array]:
        """Where the next step starts, and its signed size. Once done, where the last step ended."""
        raise NotImplementedError

    def arrive(self, trajectory: Any, scratch: Any, phase: Phase) -> tuple[Any, Any]:
        raise NotImplementedError

    def finish(self, trajectory: Any, scratch: Any) -> tuple[Point, Info]:
        raise NotImplementedError

    def unlearnt(self) -> Any:
        """The start of whatever the kernel tunes for itself."""
        return ()

    def learn(self, learnt: Any, trajectory: Any, info: Info, scale: Array, mixing: Any) -> tuple[Any, Array]:
        """That tuning after one more transition, and the acceptance rate to steer the step size by."""
        return learnt, info.acceptance_rate

    def settle(self, learnt: Any) -> Any:
        """That tuning as it is to be frozen. Runs on the host, on all chains at once."""
        return learnt


class Sampler:
    """The settings that every sampler has. Subclasses are frozen dataclasses."""

    target_accept: float
    metric: str
    step_size: float | None
    ad: Backend | str | None

    @property
    def _kernel(self) -> Kernel:
        raise NotImplementedError

    def __post_init__(self) -> None:
        name = type(self).__name__
        if not (isinstance(self.target_accept, Real) and 0 < self.target_accept < 1):
            raise ModelError(f"{name}: target_accept must lie between 0 and 1, not {self.target_accept!r}")
        if not isinstance(self.metric, str) or self.metric not in METRICS:
            raise ModelError(f"{name}: metric must be one of {', '.join(map(repr, METRICS))}, not {self.metric!r}")
        check_length(f"{name}: step_size", self.step_size)
        resolve(self.ad)


def check_length(name: str, value: Any) -> None:
    if value is not None and (isinstance(value, bool) or not (isinstance(value, Real) and 0 < float(value) < math.inf)):
        raise ModelError(f"{name} must be a positive number, or None to have it chosen, not {value!r}")


def select(condition: Array, chosen: Any, otherwise: Any) -> Any:
    return jax.tree.map(lambda a, b: lax.select(condition, a, b), chosen, otherwise)


def row(table: Array, index: Array | int) -> Array:
    return lax.dynamic_index_in_dim(table, index, keepdims=False, allow_negative_indices=False)


def with_row(table: Array, index: Array | int, value: Array) -> Array:
    return lax.dynamic_update_index_in_dim(table, value, index, 0, allow_negative_indices=False)
