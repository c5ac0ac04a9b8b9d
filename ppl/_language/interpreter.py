"""The one interpreter. It runs a model's body, and an effect handler supplies the value of each random site.

A *body* is a model's function, a *statement* is a call such as `param` within it, and a *site* is what one makes.
An *outcome* is the site of an `observe`, and its *gaps* are its missing entries. A *layout* is the record of a model's
sites that a first, traced run of its body gives.
"""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import get_opaque_trace_state

from ppl._graph.epochs import note_own_trace
from ppl._graph.explaining import explained_errors
from ppl._language.constructors import wrong_arguments
from ppl._language.dimensions import Dimension, Dimensions, check_name
from ppl._language.frozen import Frozen, RowLabels
from ppl._language.restatement import Restatement
from ppl._utils.arrays import Numbers, Numeric, Shape, Tensor, running_eagerly
from ppl._utils.errors import ModelError
from ppl._utils.labels import Labels
from ppl.distributions import Distribution
from ppl.distributions._base import check_terms
from ppl.distributions._family import Family, log_density_at
from ppl.distributions._supports import Value

Body: TypeAlias = "functools.partial[object]"  # a model function with its arguments


@dataclass
class Site:
    """What one statement made in one run of a body.

    The last axes of a random site's shape are those of one *event*, such as a vector of a multivariate normal. The
    others are its *batch*, and it has one *term* of the log density for each event.

    A `Layout` keeps a copy of each site without its traced arrays. That copy has no live distribution, and has the
    facts about it that the second block of fields lists.
    """

    name: str
    kind: str  # the statement that made it, or "fixed" for a parameter set by `condition`
    shape: Shape
    dims: tuple[str, ...] | None = None
    value: Any = None  # an array or None; in a layout, `...` stands for one that depends on parameters
    live_distribution: Distribution | None = None

    # Of the distribution of a layout's site
    description: str = ""  # as text
    template: str = ""  # the same text, but each array argument is its number between NUL characters
    event_ndim: int = 0
    is_normalised: bool = True
    is_tied: bool = False  # whether the entries of one event depend on each other
    takes_missing: bool = False  # whether any of an event's entries can be left out of its density
    time_axis: int | None = None  # of a series, counted from the end
    is_grouped: bool = False  # whether it lies along a dimension that `index` declared

    # Of a parameter
    centered: bool | str = "auto"
    imputes: str | None = None  # the outcome whose gaps it fills
    restatement: Restatement | None = None  # if a fit holds it in other terms
    like: object = None  # the array of a user's pytree that gave it its shape

    # Of an outcome or a factor
    is_likelihood: bool = False
    weights: np.ndarray | None = None  # by event
    missing: np.ndarray | None = None  # by event, whether all of it is missing; None if none is
    missing_mask: np.ndarray | None = None  # by entry, whether it is missing; None unless some event is missing in part
    completed: Any = None  # its data with unknowns in the gaps, if `impute` asks for that; `...` in a layout
    is_inside: bool = False  # whether its data was found to lie in the support, whatever the parameters

    # Of data that came with labels
    columns: list[str] | None = None  # if it was a table
    axes: Sequence[tuple[Hashable, "Labels | None"]] = ()  # the name and the labels that each axis came with
    aligned: Sequence[str | None] = ()  # the dimension that each of those follows
    moved: Sequence[int] = ()  # the axes whose entries changed places, to follow it

    # Of a constant
    is_coding: bool = False  # whether a statement made it for its own use, such as a formula's means or knots
    only_shapes_priors: bool = False  # whether the draws that a fit holds mean the same without it

    # Of a check
    message: str = ""
    is_strict: bool = False  # whether `require` made it, so that failing can be an error and not just a warning

    @property
    def where(self) -> str:
        """The statement as the user wrote it, for the start of a message."""
        if self.imputes:
            return f'observe("{self.imputes}")'
        statement = "param" if self.kind == "fixed" else self.kind
        return f'{statement}("{self.name}")'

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
        event_ndim = self.event_ndim if self.live_distribution is None else self.distribution.support.event_ndim
        return len(self.shape) - event_ndim

    @property
    def batch_shape(self) -> Shape:
        return self.shape[: self.batch_ndim]

    @property
    def event_shape(self) -> Shape:
        return self.shape[self.batch_ndim :]

    @property
    def event_axes(self) -> tuple[int, ...]:
        return tuple(range(self.batch_ndim, len(self.shape)))

    @property
    def has_data(self) -> bool:
        """Whether its value is a known array: neither None, nor one that depends on parameters."""
        return isinstance(self.value, np.ndarray)

    @property
    def has_copies(self) -> bool:
        """Whether some row has a weight other than 0 or 1."""
        return self.weights is not None and not np.isin(self.weights, (0, 1)).all()

    @property
    def absent(self) -> np.ndarray:
        """Flags for the entries that were not observed, in the site's shape."""
        if self.missing_mask is not None:
            return np.broadcast_to(self.missing_mask, self.shape)
        if self.missing is not None:
            return np.broadcast_to(along_first(self.missing, len(self.shape)), self.shape)
        return np.broadcast_to(False, self.shape)

    @property
    def interior(self) -> Numeric:
        """An arbitrary event that lies inside the support."""
        return self.distribution.support.interior(self.event_shape)

    @property
    def filled(self) -> Array:
        """The site's value, with something harmless in the gaps."""
        return jnp.where(self.absent, self.interior, self.value)

    def terms(self, at: Value | None = None) -> Array:
        """The log density of each event before any weights, and 0 for a missing one.

        For a parameter, `at` is its value as the transform from unconstrained coordinates made it, which may hold more
        exact forms of that value, such as its logarithm.
        """
        if self.kind == "factor":
            return jnp.asarray(self.value)
        dist = self.distribution
        if at is not None:
            return log_density_at(dist, at)[0]
        if self.completed is not None:
            return check_terms(dist, dist.logpdf(self.completed), self.batch_shape)
        if self.missing_mask is not None:
            return dist._logpdf_present(self.filled, self.missing_mask)
        if self.missing is not None:
            return jnp.where(self.missing, 0, check_terms(dist, dist.logpdf(self.filled), self.batch_shape))
        return check_terms(dist, dist.logpdf(self.value), self.batch_shape)

    def weighted(self, terms: Any) -> Any:
        """NumPy or JAX terms times their weights. One of weight 0 adds nothing, even if it is infinite."""
        if self.weights is None:
            return terms
        weights = along_first(self.weights, np.ndim(terms))
        library = np if isinstance(terms, np.ndarray) else jnp
        return weights * library.where(weights > 0, terms, 0)

    def log_total(self, at: Value | None = None) -> Array:
        """The weighted sum of `terms`. Only a parameter has an `at`, and it has no weights."""
        return self.terms_and_total()[1] if at is None else log_density_at(self.distribution, at)[1]

    def terms_and_total(self) -> tuple[Array, Array]:
        """`terms` and their weighted sum, by a quicker way where the value is known to lie in the support."""
        dist = self.live_distribution
        if self.is_inside and self.missing is None and isinstance(dist, Family):
            data = Value(self.value.astype(float, copy=False))
            terms, total = log_density_at(dist._for_data(self.value), data)
            if self.weights is None:
                return terms, total
        else:
            terms = self.terms()
        return terms, self.weighted(terms).sum()


def along_first(array: np.ndarray, ndim: int) -> np.ndarray:
    """The array, shaped to broadcast against the first axes of one of this rank."""
    return array.reshape(array.shape + (1,) * (ndim - array.ndim))


class Handler:
    """An effect handler. Each method gives what the statement of its name returns, in one run of a body."""

    def param(self, site: Site) -> Tensor:
        raise NotImplementedError

    def observe(self, site: Site) -> Tensor:
        if site.completed is not None:
            return site.completed
        return site.value.copy() if site.has_data else site.value

    def data(self, site: Site) -> np.ndarray:
        return site.value.copy()

    def draw(self, site: Site) -> Tensor:
        """A placeholder, since nothing that is being fitted may read a draw."""
        return jnp.full(site.shape, 0 if site.distribution.support.is_discrete else jnp.nan)

    def known(self, name: str, value: Numbers | None) -> Numbers | None:
        """The value that `observe` is to use, which here is the one that it was given.

        A subclass returns a NumPy array in place of a traced value that depends on the data alone, such as jnp.log(y).
        """
        return value


@dataclass(frozen=True)
class Context:
    """What a body runs under, besides its arguments."""

    fixed: Mapping[str, Numbers] = field(default_factory=dict)  # the parameters that `condition` has set
    kept: Mapping[str, np.ndarray] = field(default_factory=dict)  # by outcome, each entry's weight: 0 if it is held out
    frozen: Frozen | None = None  # the levels and constants of a fit
    is_simulated: bool = False  # so the gaps of an outcome will be drawn, and later terms may read them
    is_shuffled: bool = False  # whether a test moves outcomes among the rows, so their support is not checked


class ModelTrace:
    """One run of a body, with the sites and the dimensions that its statements have made so far."""

    def __init__(self, handler: Handler, context: Context) -> None:
        self.handler = handler
        self.context = context
        self.frozen = context.frozen
        self.sites: dict[str, Site] = {}
        self.dimensions = Dimensions()
        self.prefix = ""  # of the names within the submodel that is running
        self.fixed: dict[str, Numbers] = {}  # by full name, what `condition` has set on the model and its submodels
        self.aligned: list[np.ndarray] = []  # the arrays that are known to be in their dimensions' order
        self.unused: list[Body] = []  # the models that were bound within this one, and have not been run
        self._trace_state = get_opaque_trace_state()

    def claim(self, name: str, kind: str) -> tuple[str, str]:
        """Check that a new site may be made here. Return its full name, and how messages refer to it."""
        full_name = self.prefix + check_name(name, f"ppl.{kind}: a site's")
        where = f'{kind}("{full_name}")'
        if full_name in self.sites:
            raise ModelError(
                f"{where}: that name is taken by an earlier {self.sites[full_name].kind}; give each site its own, "
                "or in place of a loop make one site with shape="
            )
        if get_opaque_trace_state() != self._trace_state:
            raise ModelError(
                f"{where} is inside a JAX transformation, such as scan, vmap, cond or jit; "
                "return the arrays from there and make one statement outside it"
            )
        return full_name, where

    def add(self, site: Site) -> Site:
        """Note a new site, once its shape is seen to fit its dimensions."""
        self.dimensions.fit(site.dims, site.shape, site.where)
        self.sites[site.name] = site
        return site

    def dimension(self, name: str, given: Labels, rows: RowLabels | None = None) -> Dimension:
        """A dimension for which the data lists these labels. A fit may put its own in their place."""
        return Dimension(len(given), given) if self.frozen is None else self.frozen.dimension(name, given, rows)

    def of_kind(self, *kinds: str) -> list[Site]:
        return [site for site in self.sites.values() if site.kind in kinds]

    def note_run(self, body: Callable[[], object]) -> None:
        """Note that a model which was bound within this one has been run after all."""
        self.unused = [other for other in self.unused if other is not body]

    def enter(self, body: Callable[[], object], fixed: Mapping[str, Numbers], prefix: str = "") -> object:
        """Run a body within this run, with a prefix on its names, and return its result.

        `fixed` is what `condition` has set on that body. If an outer model fixes the same parameter, its value wins.
        """
        self.note_run(body)
        outer_prefix = self.prefix
        self.prefix += prefix
        self.fixed = {self.prefix + name: value for name, value in fixed.items()} | self.fixed
        try:
            return body()
        finally:
            self.prefix = outer_prefix

    def last_statement(self) -> str | None:
        """How messages refer to the latest site, if there is one."""
        return next((site.where for site in reversed(self.sites.values())), None)


_current: ContextVar[ModelTrace | None] = ContextVar("run", default=None)


def running() -> ModelTrace | None:
    """The run of the body that is running, if one is."""
    return _current.get()


def current(statement: str) -> ModelTrace:
    """The run that a statement belongs to. A statement outside any model is refused."""
    run = running()
    if run is None:
        raise ModelError(
            f"ppl.{statement} was called outside a model; put it in a function decorated with @ppl.model, "
            "and pass that function's result to ppl.sample"
        )
    return run


def interpret(body: Callable[[], object], context: Context, handler: Handler, *, eager: bool = False) -> ModelTrace:
    """Run a body under a handler, and return the record of that run.

    `eager` says that parameters may be concrete arrays rather than tracers. A body that calls another model's function
    and never runs the result is refused.
    """
    if outer := running():
        outer.note_run(body)
    run = ModelTrace(handler, context)
    note_own_trace()
    run_token = _current.set(run)
    eager_token = running_eagerly.set(eager)
    try:
        with explained_errors(run.last_statement, wrong_arguments):
            run.enter(body, context.fixed)
    finally:
        _current.reset(run_token)
        running_eagerly.reset(eager_token)
    if run.unused:
        name = getattr(run.unused[0].func, "__name__", "model")
        raise ModelError(
            f"{name}(…) was called inside another model, where that only binds its arguments and adds no sites; "
            f'run it with ppl.submodel("{name}", {name}(…))'
        )
    return run
