"""A model's log joint with its discrete parameters summed out, and `Model.log_density()`.

The *body* is the model's function. A *site* is one of its statements, and a site's *terms* are the log densities of its
events. The *handler* gives each parameter its value as the body runs. The *layout* is what a first run of the body,
called discovery, found of its sites.
"""

from collections.abc import Callable, Collection, Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._language.density import Density
from ppl._language.interpreter import ModelTrace, Site
from ppl._language.layout import Interpret, Layout
from ppl._log_density import LogDensity
from ppl._rewrites.composition import marginalisation
from ppl._utils.arrays import Numbers, PyTree, is_traced
from ppl._utils.errors import ModelError


def marginalised(
    handler: Density,
    interpret: Interpret,
    eager: bool,
    compute: Callable[[ModelTrace], PyTree],
    scored: Collection[str] | None = None,
) -> tuple[PyTree, Array | None]:
    """Run a body with any discrete parameters summed out.

    It gives `compute` of the run, which must not read those parameters; and the log marginal of the terms that do read
    them, or None if there are no such parameters. Only the `scored` sites' terms count, if they are named.
    """
    marginal = marginalisation(handler.layout)
    if marginal is None:
        return compute(handler.run(interpret, eager)), None

    def terms_of(site: Site) -> Array:
        return site.terms(handler.points[site.name]) if site.name in handler.points else site.terms_and_total()[0]

    def given(removed: dict[str, Array]) -> tuple[PyTree, dict[str, Array]]:
        handler.removed = removed
        run = handler.run(interpret, eager)
        terms = {name: terms_of(run.sites[name]) for name in marginal.readers if scored is None or name in scored}
        return compute(run), terms

    return marginal.log_marginal(given)


def log_joint(handler: Density, interpret: Interpret, eager: bool) -> Array:
    """The log density of all a model's sites, with its discrete parameters summed out."""
    rest, log_marginal = marginalised(handler, interpret, eager, handler.total)
    return rest if log_marginal is None else rest + log_marginal


class ModelDensity(LogDensity):
    """`Model.log_density()`: the model as written, in its own unconstrained coordinates."""

    def __init__(self, interpret: Interpret, discover: Callable[[], Layout]) -> None:
        def log_density(x: Array) -> Array:
            layout = self._layout
            with layout.current_traces():
                return log_joint(Density(layout, x), interpret, eager=True)

        self._interpret = interpret
        self._discover = discover
        self._first = discover()
        super().__init__(log_density, dimension(self._first))
        self._coordinates = self._first.coordinates

    @property
    def _layout(self) -> Layout:
        """The model's layout, discovered again each time if the first one may be out of date.

        It may be if it holds values that were worked out from the data or from globals, since those can change.
        """
        may_be_stale = (
            self._first.has_derived_outcomes
            or self._first.of_kind("constant")
            or self._first.summed
            or self._first.graph.calls_user_code
        )
        return self._discover() if may_be_stale else self._first

    def constrain(self, x: Numbers) -> dict[str, Array]:
        layout = self._layout
        with layout.current_traces():
            run = self._interpret(Density(layout, self._vector(x)), eager=True)
        return {site.name: site.value for site in run.of_kind("param") if site.name in layout.coordinates}

    def unconstrain(self, values: Mapping[str, Numbers]) -> Array:
        """The vector x at these values of all the parameters. It raises if a concrete one is not inside its support."""
        layout = self._layout
        given = layout.check_names(values, "unconstrain", complete=True)
        with layout.current_traces():
            handler = Density(layout, jnp.zeros(self.dim), given=given)
            self._interpret(handler, eager=True)
        x = handler.position()
        if is_traced(x):
            return x
        bad = ~np.isfinite(np.asarray(x))
        if bad.any():
            raise ModelError(
                f"unconstrain: {self._coordinates.name(bad)} is on the boundary of its support or "
                "outside it; give a value strictly inside"
            )
        return x


def dimension(layout: Layout) -> int:
    """The number of a model's continuous coordinates. It refuses a model that has none."""
    if not layout.coordinates.dim:
        raise ModelError(
            "the model has no free parameters that are continuous; add one with ppl.param, or evaluate it with logp({})"
        )
    return layout.coordinates.dim
