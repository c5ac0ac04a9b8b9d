"""The `model` decorator and the `Model` that a decorated function returns.

The *body* is the decorated function, and a *site* is what one statement in it makes. A *layout* lists the sites and
dimensions, as found by tracing the body. An *effect handler* supplies the value of each random site in one run.
"""

import functools
import html
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ParamSpec

import jax.numpy as jnp
from jax import Array

from ppl._language.density import total
from ppl._language.dimensions import check_name
from ppl._language.discovery import Variation, discover
from ppl._language.fittable import require_fittable, require_outcomes
from ppl._language.frozen import Frozen
from ppl._language.interpreter import Body, Context, Handler, ModelTrace, current, interpret, running
from ppl._language.layout import SCORED, Layout
from ppl._language.missing import check_missing
from ppl._language.picture import ModelGraph, parents, table_of_sites
from ppl._language.replay import Replay
from ppl._log_density import LogDensity
from ppl._rewrites.composition import marginalisation
from ppl._rewrites.joint import ModelDensity
from ppl._trees import by_leaf
from ppl._utils.arrays import Numbers
from ppl._utils.errors import ModelError, brief

Arguments = ParamSpec("Arguments")


class Model:
    """A model function with its arguments bound. Its body is run again, on them, for each use.

    Example:
        >>> coin([1, 0, 1])
        Model coin
          param    p      ()   Beta(a=1, b=1)
          observe  heads  (3)  Bernoulli(p=p)  reads p
    """

    def __init__(self, name: str, body: Body, context: Context) -> None:
        self._name = name
        self._body = body
        self._context = context

    def logp(self, values: Mapping[str, Numbers]) -> Array:
        """The log joint density at a dict of constrained values, with no Jacobian.

        Args:
            values: one for every continuous parameter, by name. Discrete ones that have none are summed out.

        Returns:
            One number, which JAX can differentiate.

        Example:
            >>> print(round(float(coin([1]).logp({"p": 0.5})), 3))
            -0.693
        """
        layout = self._fitted_layout()
        values = layout.check_names(values, "logp", complete=True)
        marginal = marginalisation(layout, given=values)
        coupled = marginal.readers if marginal else ()

        def terms_at(discrete: dict[str, Array]) -> tuple[list[Array], dict[str, Array]]:
            """The log densities of the sites, with the summed-out parameters at these values.

            First come the weighted ones that read no such parameter, and then by site the unweighted ones that do.
            """
            run = self._interpret(Replay(layout, {**values, **discrete}), eager=True)
            layout.check_same_run(run)
            plain = [site.weighted(site.terms()) for site in run.of_kind(*SCORED) if site.name not in coupled]
            return plain, {name: run.sites[name].terms() for name in coupled}

        with layout.current_traces():
            if marginal:
                terms, log_marginal = marginal.log_marginal(terms_at)
                terms.append(log_marginal)
            else:
                terms, _ = terms_at({})
        # A value outside its own support is impossible, whatever NaN it then causes further down.
        impossible_terms = total([(term == -jnp.inf).astype(float) for term in terms])
        return jnp.where(impossible_terms > 0, -jnp.inf, total(terms))

    def condition(self, values: Mapping[str, Numbers]) -> "Model":
        """A new model in which these parameters are fixed. Their priors stay in the log joint.

        Args:
            values: for some parameters, by name.

        Returns:
            The new `Model`.

        Example:
            >>> print(round(float(coin([1]).condition({"p": 0.5}).logp({})), 3))
            -0.693
        """
        if not isinstance(values, Mapping):
            raise ModelError(f"condition takes a dict of values by parameter name, not {type(values).__name__}")
        conditioned = self._under(fixed={**self._context.fixed, **values})
        if running():  # within another model, that model's own discovery checks the names
            return conditioned
        sites = conditioned._layout().sites
        return self._under(fixed=by_leaf(conditioned._context.fixed, sites))

    def log_density(self) -> LogDensity:
        """The density on a flat unconstrained vector, Jacobian included.

        Returns:
            A `LogDensity`.

        Example:
            >>> coin([1]).log_density()
            LogDensity(dim=1)
        """
        return ModelDensity(self._interpret, self._fitted_layout)

    def graph(self) -> ModelGraph:
        """The sites and what each reads, with plates for dimensions. A notebook shows it as a picture.

        Returns:
            An object whose `source` is DOT text, and whose `svg()` is the picture. Drawing needs Graphviz.

        Example:
            >>> "n0 -> n1" in coin([1]).graph().source
            True
        """
        layout = self._layout(traceable=True)
        return ModelGraph(layout, parents(self._interpret, layout))

    def __reduce__(self) -> tuple[Callable[..., "Model"], tuple[object, ...]]:
        """Pickle the decorated wrapper in place of the body, if the body's name leads to that wrapper.

        Pickle stores a function by its name, and would refuse a body whose name belongs to another object.
        """
        function = self._body.func
        named: object = sys.modules.get(getattr(function, "__module__", ""))
        for part in getattr(function, "__qualname__", "").split("."):
            named = getattr(named, part, None)
        if getattr(named, "__wrapped__", None) is not function:
            return Model, (self._name, self._body, self._context)
        return _unpickled, (named, self._body.args, self._body.keywords, self._context)

    def _interpret(self, handler: Handler, *, eager: bool = False) -> ModelTrace:
        """Run the body under an effect handler."""
        return interpret(self._body, self._context, handler, eager=eager)

    @property
    def _frozen(self) -> Frozen:
        """The fitted levels and constants, for a model that is being run on new data with the draws of a fit."""
        assert self._context.frozen is not None
        return self._context.frozen

    def _under(self, **changes: Any) -> "Model":
        """The same call of the body, with these fields of its `Context` replaced."""
        return Model(self._name, self._body, replace(self._context, **changes))

    def _layout(self, variation: Variation | None = None, *, traceable: bool | None = None) -> Layout:
        """The model's sites, dimensions and graph, found afresh. `discover` explains the arguments."""
        return discover(self._interpret, variation, traceable=traceable)

    def _scored_layout(self, variation: Variation | None = None, *, traceable: bool | None = None) -> Layout:
        """The layout, after refusing an outcome that has no data, and a term that takes missing values for numbers."""
        layout = self._layout(variation, traceable=traceable)
        require_outcomes(layout)
        check_missing(self._interpret, layout, variation or Variation())
        return layout

    def _fitted_layout(self, *, traceable: bool | None = None) -> Layout:
        """`_scored_layout`, after also refusing a model whose graph shows that its density cannot be fitted."""
        layout = self._scored_layout(traceable=traceable)
        require_fittable(layout)
        return layout

    def __repr__(self) -> str:
        try:
            rows = table_of_sites(self._interpret, self._layout())
        except Exception as error:  # a repr is shown unasked, by debuggers and tracebacks too
            return f"Model {self._name}, which fails to run: {error}"
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([f"Model {self._name}", *lines])

    def _repr_html_(self) -> str:
        def row(cells: list[str], tag: str) -> str:
            items = "".join(f'<{tag} style="text-align:left">{html.escape(cell)}</{tag}>' for cell in cells)
            return f"<tr>{items}</tr>"

        header = row(["statement", "name", "shape", "distribution", ""], "th")
        body = "".join(row(cells, "td") for cells in table_of_sites(self._interpret, self._layout()))
        return f"<table><caption>Model {html.escape(self._name)}</caption>{header}{body}</table>"


def _unpickled(decorated: Any, args: tuple[object, ...], keywords: dict[str, object], context: Context) -> Model:
    """The model that `Model.__reduce__` took apart."""
    return Model(decorated.__name__, functools.partial(decorated.__wrapped__, *args, **keywords), context)


def model(function: Callable[Arguments, object]) -> Callable[Arguments, Model]:
    """Decorate a function made of `ppl` statements. Calling it binds its arguments and returns a `Model`.

    Args:
        function: the body, which may take any arguments.

    Returns:
        A function of the same arguments that returns a `Model`.

    Example:
        >>> @ppl.model
        ... def coin(tosses):
        ...     ppl.observe("heads", dist.Bernoulli(ppl.param("p", dist.Beta(1, 1))), tosses)
        >>> print(coin([1, 0, 1]).logp({"p": 0.5}).round(3))
        -2.079
    """
    if not callable(function):
        raise ModelError(f"@ppl.model decorates a function, not {function!r}")
    name = getattr(function, "__name__", "model")

    @functools.wraps(function)
    def bind(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Model:
        inspect.signature(function).bind(*args, **kwargs)  # a wrong argument fails here, and not at the first use
        body = functools.partial(function, *args, **kwargs)
        if run := running():
            run.unused.append(body)
        return Model(name, body, Context())

    return bind


def submodel(name: str, model: Model) -> Any:
    """Run a bound model with its sites prefixed `name.`, and return what it returns. Dimensions are shared.

    Args:
        name: the prefix.
        model: a model called with its arguments.

    Returns:
        What its body returns.

    Example:
        >>> ppl.model(lambda: ppl.submodel("left", coin([1])))()
        Model <lambda>
          param    left.p      ()   Beta(a=1, b=1)
          observe  left.heads  (1)  Bernoulli(p=left.p)  reads left.p
    """
    run = current("submodel")
    check_name(name, "ppl.submodel: the")
    inner = as_model(model, f'submodel("{name}")')
    return run.enter(inner._body, inner._context.fixed, f"{name}.")


def as_model(value: object, where: str) -> Model:
    """What a user passed as a model, or a refusal that says how to make one of it."""
    if isinstance(value, Model):
        return value
    if isinstance(value, str):
        remedy = f"inside a model, declare an unknown with ppl.param({value!r}, prior) and data with ppl.observe"
    elif inspect.isfunction(value):
        decorate = "" if hasattr(value, "__wrapped__") else "decorate it with @ppl.model and "
        remedy = f"{decorate}call it with its data first: {value.__name__}(…)"
    else:
        remedy = "call a function decorated with @ppl.model, and pass what it returns"
    raise ModelError(f"{where} takes a model, not {brief(value)}; {remedy}")
