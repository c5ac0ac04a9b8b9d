"""One transition of a Hamiltonian sampler: a kernel, the integrator that takes its steps, and dual averaging.

A kernel, such as NUTS, decides how a trajectory grows and which of its points is drawn. Dual averaging tunes the step
size. A coordinate rotates if the integrator follows the exact, circular flow of a normal that warm-up fitted, in place
of leapfrog's straight drift. A centring says how far each hierarchical parameter is centred.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl._target import Centring, Point
from ppl._utils.arrays import Numeric, PyTree
from ppl.inference._adaptation.step_size import StepSize
from ppl.inference._kernels.hamiltonian import CorrelationRoot, Dynamics, Rotation, leaves_trust_region
from ppl.inference._kernels.kernel import Info, Kernel, TransitionInput, select
from ppl.inference._runtime.block import Noise, Transition

# A step that rotates is at most a quarter of a turn, which in a normal gives an independent draw.
_LONGEST_ROTATION = np.pi / 2
# Long steps can stick where a scale is small, in places that warm-up never saw. So one transition in so many takes
# steps about as short as leapfrog's would be, which lets a chain out again. That adds an eighth to the gradients.
_CAREFUL_PERIOD = 16
_CAREFUL_FACTOR = 1 / 3


class HamiltonianChain(NamedTuple):
    """One chain's own state."""

    point: Point  # with its gradient whitened
    scale: Array  # the diagonal part of the metric
    step: StepSize
    learnt: PyTree  # what the kernel tunes for itself


class Control(NamedTuple):
    """What warm-up has decided for all the chains."""

    root: CorrelationRoot  # the part of the metric that is not diagonal
    rotation: Rotation | None  # None if the run may never rotate
    is_rotating: Numeric  # whether any coordinate rotates, with a step size that was tuned for that
    centring: Centring
    max_steps: Numeric
    floor_width: Numeric  # sets the least length of a trajectory
    target_accept: Numeric
    gain: Numeric  # of dual averaging; 0 freezes the step size and the kernel's own tuning
    is_warmup: Numeric
    is_safe: Numeric  # whether to stop at a point whose density is finite but whose gradient is not
    max_energy_error: Numeric

    def dynamics(self, chain: HamiltonianChain) -> Dynamics:
        return Dynamics(chain.scale, self.root, self.rotation)


class HamiltonianDraw(NamedTuple):
    """What the host is told of a transition."""

    point: Point
    info: Info


def _begin(kernel: Kernel, control: Control, chain: HamiltonianChain, noise: Noise, number: Array) -> PyTree:
    """A trajectory from the chain's point, whose momentum is the noise's normals.

    While coordinates rotate, every `_CAREFUL_PERIOD`th transition takes shorter steps.
    """
    step_size = jnp.asarray(chain.step.size, noise.normals.dtype)
    if control.rotation is not None:
        is_careful = (number % _CAREFUL_PERIOD == _CAREFUL_PERIOD - 1) & control.is_rotating
        step_size = jnp.where(is_careful, _CAREFUL_FACTOR * step_size, step_size)
    given = TransitionInput(
        uniforms=noise.uniforms,
        step_size=step_size,
        max_steps=jnp.asarray(control.max_steps),
        floor_width=jnp.asarray(control.floor_width),
        number=number,
        learnt=chain.learnt,
        max_energy_error=control.max_energy_error,
    )
    return kernel.begin(control.dynamics(chain).phase(chain.point, noise.normals), given)


def _arrive(kernel: Kernel, *arguments: PyTree) -> PyTree:
    """Add a finished step to the trajectory. It is a plain function so that `_of_kernel` can compile it."""
    return kernel.arrive(*arguments)


def _finish(
    kernel: Kernel, control: Control, chain: HamiltonianChain, trajectory: PyTree, scratch: PyTree
) -> tuple[HamiltonianChain, HamiltonianDraw]:
    """The chain after the transition, and its draw. In warm-up the step size and the kernel are tuned."""
    point, info = kernel.finish(trajectory, scratch)
    # In safe mode, a point whose gradient is not finite becomes the draw, so that the host sees it and stops.
    last = kernel.departure(trajectory)[0].point
    is_at_fault = jnp.isfinite(last.log_density) & ~jnp.isfinite(last.gradient.sum()) & control.is_safe
    point = select(is_at_fault, last, point)
    learnt, acceptance = kernel.learn(chain.learnt, trajectory, info, control.dynamics(chain))
    largest_step = np.inf if control.rotation is None else jnp.where(control.is_rotating, _LONGEST_ROTATION, np.inf)
    shortfall = jnp.subtract(control.target_accept, acceptance)
    step = chain.step.updated(shortfall, control.gain, largest_step)
    step, learnt = select(jnp.greater(control.gain, 0), (step, learnt), (chain.step, chain.learnt))
    return HamiltonianChain(point, chain.scale, step, learnt), HamiltonianDraw(point, info)


@dataclass(frozen=True)
class HamiltonianTransition(Transition):
    """A kernel's transition on a model's gradient."""

    kernel: Kernel
    value_and_grad: Callable[[PyTree, Array, Centring], tuple[Array, Array]]  # of (data, x, centring)
    is_compiled: bool = True
    # Whether a very long move in warm-up counts as a divergence, with the model never evaluated where it ends. An
    # adaptive solver could crawl there.
    has_trust_region: bool = False

    def scratch(self, chain: HamiltonianChain) -> PyTree:
        return self.kernel.scratch(chain.point)

    def begin(self, control: Control, chain: HamiltonianChain, noise: Noise, number: Array) -> PyTree:
        return self._of_kernel(_begin)(control, chain, noise, number)

    def step(
        self, data: PyTree, control: Control, chain: HamiltonianChain, trajectory: PyTree, scratch: PyTree
    ) -> PyTree:
        start, size = self.kernel.departure(trajectory)

        def evaluate(x: Array) -> tuple[Array, Array]:
            """The log density and its gradient. In warm-up the density outside any trust region is −∞."""
            # Without the barriers, XLA would work out the position and the value again for each of their readers.
            x = lax.optimization_barrier(x)
            if not self.has_trust_region:
                value, gradient = self.value_and_grad(data, x, control.centring)
                return lax.optimization_barrier(value), gradient
            is_outside = leaves_trust_region(start.point.position, x, chain.scale) & control.is_warmup
            x = jnp.where(is_outside, start.point.position, x)
            value, gradient = self.value_and_grad(data, x, control.centring)
            return jnp.where(is_outside, -jnp.inf, value), gradient

        end = control.dynamics(chain).step(evaluate, start, size)
        return self._of_kernel(_arrive)(trajectory, scratch, end)

    def finish(
        self, data: PyTree, control: Control, chain: HamiltonianChain, trajectory: PyTree, scratch: PyTree
    ) -> tuple[HamiltonianChain, HamiltonianDraw]:
        return self._of_kernel(_finish)(control, chain, trajectory, scratch)

    def _of_kernel(self, function: Callable[..., PyTree]) -> Callable[..., PyTree]:
        """The function with the kernel as its first argument. If the model runs in Python, it is compiled alone."""
        if not self.is_compiled:
            function = jax.jit(function, static_argnums=0)
        return partial(function, self.kernel)
