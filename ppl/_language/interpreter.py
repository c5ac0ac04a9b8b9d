"""The one interpreter. It runs a model's body, and an effect handler supplies the value of each random site."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import get_opaque_trace_state

from ppl._graph.epochs import note_own_trace
from ppl._graph.explaining import explained_errors
from ppl._language.constructors import wrong_arguments
from ppl._language.dimensions import Dimension, Dimensions, check_name
from ppl._language.frozen import Frozen
from ppl._language.restatement import Restatement
from ppl._utils.arrays import Shape, running_eagerly
from ppl._utils.errors import ModelError
from ppl._utils.labels import Labels
from ppl.distributions import Distribution
from ppl.distributions._base import check_terms
from ppl.distributions._family import Family, log_density_at
from ppl.distributions._supports import Value


@dataclass
class Site:
    name: str
    kind: str  # the statement that made it, or "fixed" for a parameter set by `condition`
    shape: Shape
    dims: tuple[str, ...] | None = None
    value: Any = None
    live_distribution: Distribution | None = None  # a layout has none, since its arrays may be traced
    description: str = ""  # kept for a layout: its distribution, as text
    template: str = ""  # kept for a layout: its distribution, with each array's place among its arguments between NULs
    centered: bool | str = "auto"
    missing: np.ndarray | None = None  # the events of an outcome that were not observed
    is_inside: bool = False  # whether its data was found to lie in the support, whatever the parameters
    is_normalised: bool = True
    event_ndim: int = 0  # kept for a layout, whose distributions are text
    is_tied: bool = False  # whether the entries of one of its events depend on each other
    takes_missing: bool = False  # whether any of an event's entries can be left out of its density
    is_grouped: bool = False  # whether it lies along a dimension that `index` declared
    time_axis: int | None = None  # of a series, counted from the end
    columns: list[str] | None = None  # of its data, if that was a table
    missing_mask: np.ndarray | None = (
        None  # the entries of an outcome that were not observed, if some events have others
    )
    weights: np.ndarray | None = None  # of its events
    completed: Any = None  # its data with the gaps filled by unknowns, if `impute` asks for that
    imputes: str | None = None  # the outcome whose gaps this parameter fills
    restatement: Restatement | None = None  # of a parameter that a fit holds in other terms
    is_coding: bool = False  # whether this constant is a statement's own, such as a formula's means or knots
    only_shapes_priors: bool = False  # whether the draws that a fit holds mean the same without this constant
    is_likelihood: bool = False
    message: str = ""  # of a check
    is_strict: bool = False  # whether a check that fails refuses, wherever a fit is not needed to tell
    axes: Sequence[Any] = ()  # the name and the labels that each axis of its data came with
    aligned: Sequence[str | None] = ()  # the dimension that each of those follows
    moved: Sequence[int] = ()  # the axes of its data whose entries changed places, to follow it

    @property
    def where(self) -> str:
        return (
            f'observe("{self.imputes}")'
            if self.imputes
            else f'{"param" if self.kind == "fixed" else self.kind}("{self.name}")'
        )

    @property
    def distribution(self) -> Distribution:
        """The distribution of a random site, in the run that made it."""
        assert self.live_distribution is not None
        return self.live_distribution

    @property
    def family(self) -> str:
        """The name of the distribution of a layout's site, such as "Normal"."""
        return self.description.partition("(")[0]

    @property
    def batch_ndim(self) -> int:
        is_live = self.live_distribution is not None
        return len(self.shape) - (self.distribution.support.event_ndim if is_live else self.event_ndim)

    @property
    def batch_shape(self) -> Shape:
        return self.shape[: self.batch_ndim]

    @property
    def has_copies(self) -> bool:
        """Whether some row has a weight other than 0 or 1."""
        return self.weights is not None and not np.isin(self.weights, (0, 1)).all()

    @property
    def absent(self) -> np.ndarray:
        """The entries that were not observed."""
        if self.missing_mask is not None or self.missing is None:
            return np.broadcast_to(False if self.missing_mask is None else self.missing_mask, self.shape)
        return np.broadcast_to(along_first(self.missing, len(self.shape)), self.shape)

    @property
    def filled(self) -> Array:
        """The site's value, with something harmless in the gaps."""
        return jnp.where(
            self.absent, self.distribution.support.interior(self.shape[len(self.batch_shape) :]), self.value
        )

    def terms(self, at: Value | None = None) -> Array:
        """The log density of each event, and 0 for a missing one. `at` is the value as its transform made it."""
        if self.kind == "factor":
            return jnp.asarray(self.value)
        dist: Distribution = self.distribution
        if at is not None:
            return log_density_at(dist, at)[0]
        if self.completed is not None or (self.missing is None and self.missing_mask is None):
            return check_terms(
                dist, dist.logpdf(self.value if self.completed is None else self.completed), self.batch_shape
            )
        if self.missing_mask is not None:
            return dist._logpdf_present(self.filled, self.missing_mask)
        return jnp.where(np.asarray(self.missing), 0, check_terms(dist, dist.logpdf(self.filled), self.batch_shape))

    def weighted(self, terms: Any) -> Any:
        if self.weights is None:
            return terms
        weights = along_first(self.weights, np.ndim(terms))
        return weights * (np if isinstance(terms, np.ndarray) else jnp).where(weights > 0, terms, 0)

    def log_total(self, at: Value | None = None) -> Array:
        return self.terms_and_total()[1] if at is None else log_density_at(self.distribution, at)[1]

    def terms_and_total(self) -> tuple[Array, Array]:
        """`terms` and their weighted sum, by a quicker way where the value is known to lie in the support."""
        if self.is_inside and self.missing is None and isinstance(self.distribution, Family):
            terms, total = log_density_at(
                self.distribution._for_data(self.value), Value(self.value.astype(float, copy=False))
            )
            return terms, total if self.weights is None else self.weighted(terms).sum()
        return (terms := self.terms()), self.weighted(terms).sum()


def along_first(array: np.ndarray, ndim: int) -> np.ndarray:
    """Shaped to broadcast against the first axes of an array of this rank."""
    return array.reshape(array.shape + (1,) * (ndim - array.ndim))


class Handler:
    """An effect handler, which decides the values of parameters and outcomes in one run of a body."""

    def param(self, site: Site) -> Any:
        raise NotImplementedError

    def observe(self, site: Site) -> Any:
        if site.completed is not None:
            return site.completed
        return site.value.copy() if isinstance(site.value, np.ndarray) else site.value

    def data(self, site: Site) -> np.ndarray:
        return site.value.copy()

    def draw(self, site: Site) -> Any:
        """Nothing that is being fitted may read it."""
        return jnp.full(site.shape, 0 if site.distribution.support.is_discrete else jnp.nan)

    def known(self, name: str, value: Any) -> Any:
        """An outcome as NumPy data, if it is a traced function of the data alone that has been worked out."""
        return value


@dataclass(frozen=True)
class Context:
    """What a body runs under, besides its arguments."""

    fixed: Mapping[str, Any] = field(default_factory=dict)  # by `condition`
    kept: Mapping[str, np.ndarray] = field(default_factory=dict)  # by outcome, each entry's weight: 0 if it is held out
    frozen: Frozen | None = None
    is_simulated: bool = False  # so the gaps of an outcome will be drawn, and later terms may read them
    is_shuffled: bool = False  # by the test of leaks, so an outcome may lie outside its new row's support


@dataclass
class ModelTrace:
    handler: Handler
    sites: dict[str, Site] = field(default_factory=dict)
    dimensions: Dimensions = field(default_factory=Dimensions)
    prefix: str = ""
    fixed: dict[str, Any] = field(default_factory=dict)
    kept: Mapping[str, np.ndarray] = field(default_factory=dict)
    frozen: Frozen | None = None
    is_simulated: bool = False
    is_shuffled: bool = False
    aligned: list[np.ndarray] = field(default_factory=list)  # the arrays known to be in their dimensions' order
    unused: list[Any] = field(default_factory=list)  # the bodies of models bound in this one and not yet run
    trace_state: Any = field(default_factory=get_opaque_trace_state)

    def claim(self, name: Any, kind: str) -> tuple[str, str]:
        """A new site's full name, and how messages refer to it."""
        full = self.prefix + check_name(name, f"ppl.{kind}: a site's")
        where = f'{kind}("{full}")'
        if full in self.sites:
            raise ModelError(
                f"{where}: that name is taken by an earlier {self.sites[full].kind}; give each site its own, "
                "or in place of a loop make one site with shape="
            )
        if get_opaque_trace_state() != self.trace_state:
            raise ModelError(
                f"{where} is inside a JAX transformation, such as scan, vmap, cond or jit; "
                "return the arrays from there and make one statement outside it"
            )
        return full, where

    def add(self, site: Site) -> Site:
        self.dimensions.fit(site.dims, site.shape, site.where)
        self.sites[site.name] = site
        return site

    def dimension(self, name: str, given: Labels, rows: "Labels | None" = None, codes: Any = None) -> Dimension:
        """A dimension for which the data lists these labels, with the fit's in their place if that is asked for."""
        return Dimension(len(given), given) if self.frozen is None else self.frozen.dimension(name, given, rows, codes)

    def of_kind(self, *kinds: str) -> list[Site]:
        return [site for site in self.sites.values() if site.kind in kinds]

    def enter(self, body: Callable[[], Any], fixed: Mapping[str, Any], prefix: str = "") -> Any:
        outer = self.prefix
        self.unused = [other for other in self.unused if other is not body]
        self.prefix += prefix
        self.fixed = {self.prefix + name: value for name, value in fixed.items()} | self.fixed
        try:
            return body()
        finally:
            self.prefix = outer


_current: ContextVar[ModelTrace | None] = ContextVar("run", default=None)


def running() -> ModelTrace | None:
    return _current.get()


def current(statement: str) -> ModelTrace:
    run = running()
    if run is None:
        raise ModelError(
            f"ppl.{statement} was called outside a model; put it in a function decorated with @ppl.model, "
            "and pass that function's result to ppl.sample"
        )
    return run


def interpret(body: Callable[[], Any], context: Context, handler: Handler, *, eager: bool = False) -> ModelTrace:
    """Run a body. `eager` says that parameters may be concrete arrays rather than tracers."""
    if outer := running():
        outer.unused = [other for other in outer.unused if other is not body]
    run = ModelTrace(handler, kept=context.kept, frozen=context.frozen, is_simulated=context.is_simulated)
    run.is_shuffled = context.is_shuffled
    note_own_trace()
    tokens = _current.set(run), running_eagerly.set(eager)
    try:
        with explained_errors(
            lambda: next((site.where for site in reversed(run.sites.values())), None), wrong_arguments
        ):
            run.enter(body, context.fixed)
    finally:
        _current.reset(tokens[0])
        running_eagerly.reset(tokens[1])
    for inner in run.unused:
        name = getattr(inner.func, "__name__", "model")
        raise ModelError(
            f"{name}(…) was called inside another model, where that only binds its arguments and adds no sites; "
            f'run it with ppl.submodel("{name}", {name}(…))'
        )
    return run
