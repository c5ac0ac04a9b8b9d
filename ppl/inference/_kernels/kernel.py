"""The interface of a kernel, which makes one transition of a Hamiltonian sampler, one integrator step at a time.

A *point* is a position with its log density and gradient. A *phase* is a point with a momentum.
"""

from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array, lax

from ppl._target import Point
from ppl._utils.arrays import Numeric, PyTree
from ppl.inference._kernels.hamiltonian import MAX_ENERGY_ERROR, Dynamics, Phase

Same = TypeVar("Same")


class Info(NamedTuple):
    """What a transition reports, under the names that ArviZ reads."""

    energy: Array
    acceptance_rate: Array
    step_size: Array
    n_steps: Array
    tree_depth: Array
    diverging: Array
    reached_max_treedepth: Array


class TransitionInput(NamedTuple):
    """What a transition is given, besides the phase that it starts from."""

    uniforms: Array
    step_size: Array
    max_steps: Array  # warm-up's limit, on top of the kernel's own
    floor_width: Array  # the whitened spread of a slow coordinate, which a trajectory should be able to cross; or 0
    number: Array  # of the transition, which all chains share
    learnt: PyTree  # what the kernel tunes for itself
    max_energy_error: Numeric = MAX_ENERGY_ERROR  # of NUTS; late warm-up is stricter, to see trouble that is rare


class Kernel:
    """One transition: `begin`, then `departure` and `arrive` around each step until done, then `finish`.

    The caller takes the steps, so the model's gradient is compiled once, and vectorised chains need not wait for each
    other. A trajectory is any pytree with a flag `done`. Subclasses are frozen dataclasses: two that are equal share
    compiled programs.
    """

    @property
    def uniforms(self) -> int:
        """How many uniform numbers a transition uses."""
        raise NotImplementedError

    def for_vectorised_chains(self) -> "Kernel":
        """The same kernel with no loop inside a step, since under `vmap` all chains would wait for the longest.

        NUTS, for example, then joins its finished subtrees at once and not in turn.
        """
        return self

    def scratch(self, point: Point) -> PyTree:
        """Working memory, whose contents need not outlive a transition."""
        return ()

    def begin(self, origin: Phase, given: TransitionInput) -> PyTree:
        """A trajectory that has taken no step. The origin's momentum is fresh."""
        raise NotImplementedError

    def departure(self, trajectory: PyTree) -> tuple[Phase, Array]:
        """The phase that the next step starts from, and the step's signed size.

        Once the trajectory is done, the phase is the one where its last step ended.
        """
        raise NotImplementedError

    def arrive(self, trajectory: PyTree, scratch: PyTree, phase: Phase) -> tuple[PyTree, PyTree]:
        """The trajectory and the scratch, after a step that ended in this phase."""
        raise NotImplementedError

    def finish(self, trajectory: PyTree, scratch: PyTree) -> tuple[Point, Info]:
        """The draw, and its statistics."""
        raise NotImplementedError

    def unlearnt(self) -> PyTree:
        """The initial value of whatever the kernel tunes for itself."""
        return ()

    def learn(self, learnt: PyTree, trajectory: PyTree, info: Info, dynamics: Dynamics) -> tuple[PyTree, Array]:
        """The kernel's tuning after one more transition, and the acceptance rate to steer the step size by."""
        return learnt, info.acceptance_rate

    def settle(self, learnt: PyTree) -> PyTree:
        """The tuning to go on from after a window of warm-up, such as an average. Runs on the host, for all chains."""
        return learnt


def select(condition: Array | np.bool_, chosen: Same, otherwise: Same) -> Same:
    """One of two pytrees of the same shapes, by a traced flag."""
    return jax.tree.map(lambda one, other: lax.select(condition, one, other), chosen, otherwise)
