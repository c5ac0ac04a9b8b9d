"""What a kernel is: one transition, cut at its leapfrog steps."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
from jax import Array, lax

from ppl._target import Point
from ppl._utils.arrays import PyTree
from ppl.inference._kernels.hamiltonian import MAX_ENERGY_ERROR, Phase


class Info(NamedTuple):
    """What a transition reports, under the names that ArviZ reads."""

    energy: Array
    acceptance_rate: Array
    step_size: Array
    n_steps: Array
    tree_depth: Array | int
    diverging: Array
    reached_max_treedepth: Array


class TransitionInput(NamedTuple):
    """What a transition starts from, besides its point."""

    momentum: Array
    uniforms: Array
    step_size: Array
    max_steps: Array  # warm-up's limit, on top of the kernel's own
    floor_width: Array  # the whitened spread of a coordinate that warm-up found to mix slowly, or 0
    number: Array  # of the transition, which all chains share
    learnt: PyTree
    max_energy_error: Array | float = MAX_ENERGY_ERROR  # late warm-up is stricter, to see trouble that is rare


Leapfrog = Callable[[Phase, Array], Phase]  # one step, of a signed size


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

    def begin(self, point: Point, given: TransitionInput) -> Any:
        raise NotImplementedError

    def departure(self, trajectory: PyTree) -> tuple[Phase, Array]:
        """Where the next step starts, and its signed size. Once done, where the last step ended."""
        raise NotImplementedError

    def arrive(self, trajectory: PyTree, scratch: PyTree, phase: Phase) -> tuple[Any, Any]:
        raise NotImplementedError

    def advance(self, trajectory: PyTree, scratch: PyTree, leapfrog: Leapfrog) -> tuple[PyTree, PyTree]:
        """One step. A kernel that takes several for it must do so in a loop, or the model is compiled for each."""
        return self.arrive(trajectory, scratch, leapfrog(*self.departure(trajectory)))

    def finish(self, trajectory: PyTree, scratch: PyTree) -> tuple[Point, Info]:
        raise NotImplementedError

    def unlearnt(self) -> Any:
        """The start of whatever the kernel tunes for itself."""
        return ()

    def learn(self, learnt: PyTree, trajectory: PyTree, info: Info, scale: Array, root: Any) -> tuple[Any, Array]:
        """The kernel's tuning after one more transition, and the acceptance rate to steer the step size by."""
        return learnt, info.acceptance_rate

    def settle(self, learnt: PyTree) -> Any:
        """The kernel's tuning as it is to be frozen. Runs on the host, on all chains at once."""
        return learnt


def select(condition: Array, chosen: Any, otherwise: Any) -> Any:
    return jax.tree.map(lambda a, b: lax.select(condition, a, b), chosen, otherwise)
