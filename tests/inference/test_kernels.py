import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import ppl
from ppl._target import Point
from ppl.inference._kernels.hamiltonian import CorrelationRoot, Dynamics, Rotation
from ppl.inference._kernels.kernel import TransitionInput
from ppl.inference._kernels.nuts import MIN_LENGTH, NutsKernel
from ppl.inference._kernels.refinement import MAX_LEVEL, TOLERANCE, StepSearch
from tests.helpers import assert_conjugate, assert_follows, conjugate, gaussian, sample

SCALES, DEPTH = np.array([1.0, 0.3, 2.5]), 6


def quartic(x):
    return -0.5 * ((x / SCALES) ** 2).sum() - 0.1 * (x**4).sum(), -x / SCALES**2 - 0.4 * x**3


PLAIN = Dynamics(1.0, CorrelationRoot())


def phase_at(x, momentum, dynamics=PLAIN):
    log_density, gradient = quartic(x)
    return dynamics.phase(Point(x, dynamics.root(dynamics.scale * gradient), log_density), momentum)


def recursive_transition(x, momentum, step, uniforms, floor_width):
    """NUTS as the papers write it. A tree is its list of (x, p, energy) in time order, and the one drawn."""
    start_energy, energies = momentum @ momentum / 2 - quartic(x)[0], []

    def weight(states):
        return sum(np.exp(start_energy - state[2]) for state in states)

    def turns(states):
        total = sum(state[1] for state in states)
        return total @ states[0][1] <= 0 or total @ states[-1][1] <= 0

    def merge(old, new, sign, level, biased):
        first, second = (old[0], new[0])[::sign]
        take = uniforms[DEPTH + level] < weight(new[0]) / weight(old[0] if biased else first + second)
        failed = turns(first + second) or turns(first + second[:1]) or turns(first[-1:] + second)
        is_tested = len(first + second) * step >= MIN_LENGTH * floor_width
        return (first + second, new[1] if take else old[1]), (
            failed and is_tested
        ) or 0 < 1.5 * MIN_LENGTH * floor_width <= len(first + second) * step

    def build(edge, sign, level):
        if level == 0:
            p = edge[1] + sign * step / 2 * quartic(edge[0])[1]
            q = edge[0] + sign * step * p
            p = p + sign * step / 2 * quartic(q)[1]
            energies.append(p @ p / 2 - quartic(q)[0])
            return ([(q, p, energies[-1])], q), energies[-1] - start_energy > 1000
        old, failed = build(edge, sign, level - 1)
        new, failed = (None, True) if failed else build(old[0][::sign][-1], sign, level - 1)
        return (None, True) if failed else merge(old, new, sign, level - 1, biased=False)

    tree = [(x, momentum, start_energy)], x
    for level in range(DEPTH):
        sign = 1 if uniforms[level] < 0.5 else -1
        new, failed = build(tree[0][::sign][-1], sign, level)
        if not failed:
            tree, failed = merge(tree, new, sign, level, biased=True)
        if failed:
            break
    return tree[1], len(energies), np.exp(np.minimum(start_energy - np.array(energies), 0)).mean()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("is_vectorised", [False, True])
def test_the_iterative_tree_is_the_recursive_one(is_vectorised):
    kernel = NutsKernel(DEPTH, is_vectorised)

    @jax.jit
    def transition(x, momentum, step, uniforms, floor_width):
        origin = phase_at(x, momentum)
        tree = kernel.begin(origin, TransitionInput(uniforms, step, 1000, floor_width, 0, ()))
        start = tree, kernel.scratch(origin.point)

        def advance(now):
            return kernel.arrive(*now, PLAIN.step(quartic, *kernel.departure(now[0])))

        return kernel.finish(*jax.lax.while_loop(lambda now: ~now[0].done, advance, start))

    rng, endings = np.random.default_rng(0), set()
    for _ in range(400):
        arguments = (
            rng.normal(size=3),
            rng.normal(size=3),
            rng.choice([0.02, 0.1, 0.3, 0.55, 0.9]),
            rng.random(2 * DEPTH),
            rng.choice([0.0, 1.5]),
        )
        (point, info), (draw, steps, acceptance) = transition(*arguments), recursive_transition(*arguments)
        assert info.n_steps == steps
        assert_allclose(point.position, draw, atol=1e-9)
        assert_allclose(info.acceptance_rate, acceptance, atol=1e-9)
        endings.add((bool(info.diverging), bool(info.reached_max_treedepth), steps == 2 ** int(info.tree_depth) - 1))
    assert len(endings) == 4  # diverged, capped, turned at the top, turned within a subtree


def test_a_refined_step_is_the_coarsest_accurate_one_and_retraces_itself():
    def step(phase, size):
        return PLAIN.step(quartic, phase, size)

    @jax.jit
    def refined(start, size):
        def small_step(search):
            return search.after(step(search.now, search.size / search.small_steps))

        return jax.lax.while_loop(lambda search: ~search.done, small_step, StepSearch.starting(start, size))

    def error(phase, size, level):
        end = phase
        for _ in range(4**level):
            end = step(end, size / 4**level)
        return np.nan_to_num(abs(numpy_energy(end) - numpy_energy(phase)), nan=np.inf), end

    def numpy_energy(phase):
        return phase.momentum @ phase.momentum / 2 - phase.point.log_density

    rng, endings = np.random.default_rng(0), set()
    for _ in range(300):
        start, size = phase_at(2 * rng.normal(size=3), rng.normal(size=3)), rng.choice([0.3, 0.6, 1.5])
        with np.errstate(all="ignore"):
            level = next(level for level in range(5) if error(start, size, level)[0] <= TOLERANCE)
            end = error(start, size, level)[1]
            is_reversible = all(error(end, -size, coarser)[0] > TOLERANCE for coarser in range(level))
        found = refined(start, size)
        assert found.is_reversible == is_reversible
        assert_allclose(found.origin.point.position, end.point.position, atol=1e-8)
        if is_reversible:
            assert_allclose(refined(found.origin, -size).origin.point.position, start.point.position, atol=1e-6)
        endings.add((min(level, 2), is_reversible))
    assert len(endings) == 5


def test_a_step_that_diverges_at_the_finest_level_is_not_passed_off_as_irreversible():
    start = phase_at(np.zeros(3), np.ones(3))
    plateau = start._replace(point=start.point._replace(log_density=-1e6))
    search = StepSearch.starting(start, 1.0)._replace(level=np.int32(MAX_LEVEL), taken=np.int32(4**MAX_LEVEL - 1))
    search = jax.lax.while_loop(lambda search: ~search.done, lambda search: search.after(plateau), search)
    assert search.is_reversible
    assert search.origin.point.log_density == -1e6


@pytest.mark.slow
def test_refined_nuts_is_exact_when_most_steps_are_refined():
    fit = sample(gaussian([1.0]), ppl.NUTS(metric="unit", step_size=8.0, refine=True), warmup=20, draws=50_000)
    assert fit.sample_stats["n_steps"].mean() > 2 * (2 ** fit.sample_stats["tree_depth"]).mean()
    assert_follows(fit.posterior["x"][..., 0], stats.norm())


@pytest.mark.parametrize("rotates", [None, [False] * 3, [True, False, True]])
def test_the_integrator_is_reversible_and_of_second_order(rotates):
    matrix = np.eye(3) + 0.2
    rotation = rotates and Rotation(
        np.ones(3), np.array(rotates), np.where(rotates, 1, 1.6), CorrelationRoot(matrix=np.linalg.inv(matrix))
    )
    dynamics = Dynamics(np.array([1.0, 0.5, 2.0]), CorrelationRoot(matrix=matrix), rotation)
    start = phase_at(np.array([0.5, -0.2, 1.0]), np.array([0.3, 0.8, -0.5]), dynamics)

    @jax.jit
    def travel(phase, step, count):
        return jax.lax.fori_loop(0, count, lambda _, now: dynamics.step(quartic, now, step), phase)

    back = travel(travel(start, 0.05, 20), -0.05, 20)
    assert_allclose([back.point.position, back.momentum], [start.point.position, start.momentum], atol=1e-12)
    errors = [travel(start, 1 / count, count).energy - start.energy for count in (100, 200)]
    assert_allclose(errors[0] / errors[1], 4, rtol=0.01)


@pytest.mark.parametrize("step", [0.1, 0.42, 0.87])
def test_nuts_does_not_overshoot_on_an_isotropic_normal(step):
    fit = sample(gaussian(np.ones(200)), ppl.NUTS(metric="unit", step_size=step), warmup=50, draws=200)
    assert (fit.sample_stats["step_size"] == step).all()
    assert fit.sample_stats["n_steps"].mean() <= 1.05 * 2 * np.pi / step


@pytest.mark.parametrize("backend", ["reverse", "forward"])
@pytest.mark.parametrize("sampler", [ppl.NUTS, ppl.HMC])
def test_conjugate_posteriors(sampler, backend):
    assert_conjugate(sample(conjugate(), sampler(ad=backend), draws=4000))


@pytest.mark.parametrize(
    "sampler", [ppl.NUTS(metric="unit", step_size=1.5), ppl.HMC(num_steps=3, metric="unit", step_size=1.5)]
)
def test_the_correction_is_exact_when_the_integrator_is_poor(sampler):
    fit = sample(gaussian([1.0]), sampler, warmup=20, draws=20_000)
    assert fit.sample_stats["acceptance_rate"].mean() < 0.85
    assert_follows(fit.posterior["x"][..., 0], stats.norm())


def test_hmc_takes_the_steps_or_the_length_it_is_given():
    fixed = sample(gaussian([1.0]), ppl.HMC(num_steps=3, metric="unit", step_size=1.5), draws=50).sample_stats
    assert (fixed["n_steps"] == 3).all()
    jittered = sample(gaussian([1.0]), ppl.HMC(trajectory_length=4, metric="unit", step_size=0.1)).sample_stats
    assert (jittered["n_steps"].min(), jittered["n_steps"].max()) == (21, 60)


def test_a_gradient_that_is_not_finite_is_a_divergence_and_never_a_draw():
    hole = ppl.LogDensity(lambda x: -0.5 * x[0] ** 2 + jnp.where(x[0] < 1, 0 * jnp.sqrt(1 - x[0]), 0), 1)
    fit = sample(hole, init={"x": [0.0]})
    assert fit.posterior["x"].max() < 1
    assert fit.sample_stats["diverging"].any()
    ppl.ad.set_safe(True)
    with pytest.raises(ppl.SamplingError, match=r"safe mode .* gradient in x\[0\] is not finite"):
        sample(hole, init={"x": [0.0]})
