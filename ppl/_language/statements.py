"""The statements that a model's body is written in.

Each makes a *site* in the current *run* of the body, except `dim` and `index`, which declare dimensions. The run's
*handler* supplies the value of each random site. `run.frozen` is what a fit kept, if the body is running under one.
"""

import datetime
from collections.abc import Sequence
from numbers import Integral
from typing import Any, TypeVar, overload

import jax.numpy as jnp
import numpy as np

from ppl._language import alignment, checks
from ppl._language.dimensions import Dimension, as_names, check_name
from ppl._language.frozen import RowLabels
from ppl._language.imputing import Imputed
from ppl._language.interpreter import ModelTrace, Site, current
from ppl._trees import TreeTemplate, by_leaf
from ppl._utils import arrays
from ppl._utils.arrays import Numbers, PyTree, Shape, Tensor, is_traced
from ppl._utils.errors import ModelError, at, first, quoted, whole_number
from ppl._utils.labels import are_inexact, are_same, as_labels, checked_positions, factorized, in_order, positions
from ppl._utils.memory import require_memory
from ppl._utils.tables import categories
from ppl.distributions import Distribution
from ppl.distributions._derived import distribution

Dims = str | Sequence[str] | None
Tree = TypeVar("Tree")


@overload
def param(
    name: str, dist: Distribution, *, shape: int | Shape | None = None, dims: Dims = None, centered: bool | str = "auto"
) -> Tensor: ...


@overload
def param(name: str, dist: Distribution, *, centered: bool | str = "auto", like: Tree) -> Tree: ...


def param(
    name: str,
    dist: Distribution,
    *,
    shape: int | Shape | None = None,
    dims: Dims = None,
    centered: bool | str = "auto",
    like: PyTree = None,
) -> PyTree:
    """An unknown with the prior `dist`. `shape` or `dims` gives its full shape, event axes included.

    `centered` decides the coordinates that a sampler moves in, never the result. By default warm-up chooses
    for each element of a location-scale prior whose scale is itself unknown.

    Args:
        name: unique within the model.
        dist: a continuous distribution, or a discrete one of finite support, which is summed out while sampling.
        shape: an integer or a tuple.
        dims: the name of a dimension for each axis.
        centered: "auto", True for the prior as written, or False for its non-centred form.
        like: in place of `shape`, a pytree of arrays, such as a network. Each array becomes an unknown of its shape
            with the prior `dist`, and is named by its path, such as "name.layers.0.weight".

    Returns:
        Its value, a JAX array; or with `like`, a pytree of them.

    Example:
        >>> ppl.model(lambda: ppl.param("b", dist.Normal(0, 1), shape=3))()
        Model <lambda>
          param  b  (3)  Normal(loc=0, scale=1)
        >>> ppl.model(lambda: ppl.param("net", dist.Normal(0, 1), like={"w": np.zeros((2, 3)), "b": 0.0}))()
        Model <lambda>
          param  net.b  ()      Normal(loc=0, scale=1)
          param  net.w  (2, 3)  Normal(loc=0, scale=1)
    """
    run = current("param")
    full_name, where = run.claim(name, "param")
    if like is not None:
        if shape is not None or dims is not None:
            raise ModelError(f"{where}: like gives the shapes, so leave out shape and dims")
        return _tree_of_params(run, TreeTemplate(like, name, where), dist, centered)
    site = Site(full_name, "param", (), as_names(dims, where), centered=centered)
    _declare(run, site, distribution(dist, f"{where}: the prior"), shape)
    if isinstance(centered, bool | np.bool_):
        site.centered = bool(centered)
    elif centered != "auto":
        raise ModelError(f'{where}: centered must be True, False or "auto", not {centered!r}')
    return _parameter_value(run, site)


def _tree_of_params(run: ModelTrace, template: TreeTemplate, prior: Distribution, centered: bool | str) -> PyTree:
    """Make a parameter for each array of a pytree, and return the tree of their values."""
    run.fixed = by_leaf(run.fixed, [run.prefix + name for name in template.shapes])
    values = []
    for name, shape in template.shapes.items():
        values.append(param(name, prior, shape=shape, centered=centered))
        run.sites[run.prefix + name].like = template.leaves[name]
    return template.filled(values)


def _declare(run: ModelTrace, site: Site, dist: Distribution, shape: int | Shape | None = None) -> None:
    """Give a site that has no data its shape, and its distribution in that shape."""
    dist = alignment.aligned_arguments(dist, site.dims, run, site.where)
    site.shape = checks.declared_shape(dist, shape, site.dims, run.dimensions, site.where)
    site.live_distribution = checks.sized(dist, site.shape, site.where)


def _parameter_value(run: ModelTrace, site: Site) -> Tensor:
    """Add a parameter to the run, and return its value. That comes from `condition`, or else from the handler.

    Unless it is fixed, a prior that can be neither sampled as asked nor summed out is refused.
    """
    if site.name in run.fixed:
        return _fixed_value(run, site)
    prior = site.distribution
    if prior.support.is_discrete:
        checks.discrete_bounds(site)  # called only to refuse a support that has no finite bounds
    elif prior._has_atoms:
        raise ModelError(
            f"{site.where}: {prior!r} is discrete in part, and gradients cannot move such a parameter; "
            "write it as a Bernoulli parameter times a continuous one, or use ppl.observe if it is data"
        )
    elif not site.centered and prior._standardised() is None:
        raise ModelError(f"{site.where}: centered=False needs a location-scale prior, which {prior!r} is not")
    run.add(site)
    site.value = run.handler.param(site)
    return site.value


def _fixed_value(run: ModelTrace, site: Site) -> Tensor:
    """Add a parameter that `condition` has set, and return that value, aligned and checked like data."""
    kept = run.frozen.kept(site.name) if run.frozen else None
    given = run.dimensions.align(run.fixed[site.name], site.dims, site.where, kept, is_parameter=True)
    site.kind = "fixed"
    site.value = checks.shaped(given.value, site)
    run.add(site)
    if is_traced(site.value):
        return site.value
    checks.check_support(site)
    return site.value.astype(int) if site.distribution.support.is_discrete else site.value


def observe(
    name: str,
    dist: Distribution,
    value: Numbers | None,
    *,
    dims: Dims = None,
    weights: Numbers | None = None,
    impute: bool = False,
) -> Tensor:
    """A term of the likelihood. Returns the value, or a draw in its place when simulating.

    Missing values are left out. Only the predictive functions accept `value=None`.

    Args:
        name: unique within the model.
        dist: the distribution of the value.
        value: numbers in a list, an array or a column.
        dims: the name of a dimension for each axis.
        weights: what each row's term is multiplied by. A whole number stands for so many copies of the row.
        impute: for a predictor. Its missing entries become the unknowns `name_imputed`.

    Returns:
        The value as a NumPy array with NaN in its gaps, or the draw. With `impute`, the data with its gaps filled.

    Example:
        >>> ppl.model(lambda: ppl.observe("y", dist.Poisson(2), [1, None, 4]))()
        Model <lambda>
          observe  y  (3)  Poisson(rate=2)
    """
    run = current("observe")
    name, where = run.claim(name, "observe")
    site = Site(name, "observe", (), as_names(dims, where), is_likelihood=True)
    dist = alignment.aligned_arguments(distribution(dist, f"{where}: the second argument"), site.dims, run, where)
    value = alignment.class_codes(run.handler.known(name, value), dist, site, run)
    if value is None:
        site.shape = checks.declared_shape(dist, None, site.dims, run.dimensions, where)
    else:
        site.value = jnp.asarray(value) if is_traced(value) else alignment.aligned_data(value, site, run).copy()
        site.shape = site.value.shape
    site.live_distribution = checks.sized(dist, site.shape, where, is_outcome=True)
    run.add(site)

    kept = run.context.kept.get(name)  # each entry's weight, in a refit that holds some out
    if site.has_data:
        checks.find_missing(site, impute, kept)
        # `check_support` refuses impossible data, and says whether it could check all of it.
        site.is_inside = not run.context.is_shuffled and checks.check_support(site)
    if weights is not None:
        weights = alignment.aligned_weights(weights, site, run)
    site.weights = checks.weights_of(weights, site, kept)
    if impute and site.has_data:
        site.completed = _completed(run, site)

    result = run.handler.observe(site)
    # The gaps of a simulated outcome will be drawn and may be read, so a valid value stands in for each NaN.
    if run.context.is_simulated and isinstance(result, np.ndarray) and site.absent.any():
        return jnp.where(site.absent, site.interior, result).astype(int if dist.support.is_discrete else float)
    return result


def _completed(run: ModelTrace, outcome: Site) -> Tensor:
    """An outcome's data, with a new parameter in its gaps if it has any."""
    if not outcome.absent.any():
        return outcome.value.astype(int if outcome.distribution.support.is_discrete else outcome.value.dtype)
    prior = Imputed(outcome)
    name, _ = run.claim(f"{outcome.name.removeprefix(run.prefix)}_imputed", "param")
    gaps_dim = f"{outcome.name}_missing"
    run.dimensions[gaps_dim] = prior.dimension(run.dimensions)
    shape = prior.batch_shape + prior.event_shape
    event_dims = [f"{name}_dim_{axis}" for axis in range(1, len(shape))]
    site = Site(name, "param", shape, (gaps_dim, *event_dims), live_distribution=prior, imputes=outcome.name)
    return prior.completed(jnp.asarray(_parameter_value(run, site)))


def draw(name: str, dist: Distribution, *, dims: Dims = None) -> Tensor:
    """A random quantity that is made for each stored draw, after the fact. No density that is fitted may read it.

    Args:
        name: unique within the model.
        dist: any distribution that can be simulated.
        dims: the name of a dimension for each axis.

    Returns:
        Its value, a JAX array.

    Example:
        >>> model = ppl.model(lambda: ppl.draw("next", dist.Bernoulli(ppl.param("p", dist.Beta(1, 1)))))()
        >>> list(ppl.prior_predictive(model, seed=1).prior.data_vars)
        ['p', 'next']
    """
    run = current("draw")
    name, where = run.claim(name, "draw")
    site = Site(name, "draw", (), as_names(dims, where))
    _declare(run, site, distribution(dist, f"{where}: the second argument"))
    run.add(site)
    site.value = run.handler.draw(site)
    site.columns = list(getattr(site.distribution, "_columns", ())) or None
    return site.value


def constant(name: str, value: Numbers) -> np.ndarray:
    """The value when fitting. The fit keeps it, and every later call with that fit gets the kept one.

    Args:
        name: unique within the model.
        value: numbers or dates, worked out from the data. If it has the labels of a dimension, it follows them.

    Returns:
        A NumPy array, or a single number. A single date, period or time with a zone keeps its type.

    Example:
        >>> model = ppl.model(lambda x: ppl.factor("sum", x - ppl.constant("centre", x.mean())))
        >>> print(model(np.array([1, 2, 6])).logp({}))
        0.0
    """
    run = current("constant")
    name, where = run.claim(name, "constant")
    if is_traced(value):
        raise ModelError(f"{where}: the value is traced; compute it from the data with NumPy")
    site = Site(name, "constant", ())
    if run.frozen is not None:
        array = run.frozen.constant(name, value, run.dimensions)
    else:
        dates = arrays.dates(value)
        array = alignment.aligned_data(value, site, run) if dates is None else dates
        if np.isnan(array).any():
            raise ModelError(f"{where}: the value is missing; leave the gaps out, as np.nanmean does")
    site.value = array.copy()
    site.shape = array.shape
    run.add(site)
    result = array.copy() if array.ndim else array[()]
    return _like_time(result, value) if isinstance(result, np.datetime64) else result


def _like_time(kept: np.datetime64, given: Numbers) -> Any:
    """A constant's time in the type of the `given` one, since a NumPy time cannot be subtracted from every column."""
    import pandas as pd

    if isinstance(given, pd.Period):
        return pd.Period(kept, given.freq)
    if zone := getattr(given, "tzinfo", None):
        return pd.Timestamp(kept, tz="UTC").tz_convert(zone)
    if type(given) is datetime.date:
        return pd.Timestamp(kept).date()
    return pd.Timestamp(kept).to_pydatetime() if type(given) is datetime.datetime else kept


def check(name: str, holds: Numbers, message: str) -> None:
    """Warn, after a fit or a prediction, if a condition fails in most of the draws.

    Args:
        name: unique within the model.
        holds: flags made from parameters and data, which should all be true.
        message: what is wrong if they are not, and what to do.

    Example:
        >>> ppl.model(lambda: ppl.check("small", ppl.param("x", dist.Normal(0, 1)) < 9, "x is too large"))()
        Model <lambda>
          param  x      ()  Normal(loc=0, scale=1)
          check  small  ()                          reads x
    """
    run = current("check")
    name, where = run.claim(name, "check")
    flags = jnp.asarray(holds) if is_traced(holds) else arrays.numbers(holds, where)
    run.add(Site(name, "check", (), value=flags.all(), message=str(message)))


def require(name: str, holds: Numbers, message: str) -> None:
    """A strict `check`, whose failure in draws from the prior or on new data is an error and not a warning.

    It also stops a fit, if it fails whatever the parameters are.
    """
    check(name, holds, message)
    run = current("check")
    run.sites[run.prefix + name].is_strict = True


def deterministic(name: str, value: Numbers, *, dims: Dims = None) -> Tensor:
    """Store a derived quantity with each draw, and return it.

    Args:
        name: unique within the model.
        value: any function of parameters and data.
        dims: the name of a dimension for each axis.

    Returns:
        The value.

    Example:
        >>> model = ppl.model(lambda: ppl.deterministic("sd", ppl.param("var", dist.Gamma(2, 1)) ** 0.5))()
        >>> list(ppl.prior_predictive(model, seed=1).prior.data_vars)
        ['var', 'sd']
    """
    run = current("deterministic")
    name, where = run.claim(name, "deterministic")
    names = as_names(dims, where)
    if names:
        value = run.dimensions.align(value, names, where).value
    array = jnp.asarray(value) if is_traced(value) else arrays.numbers(value, where)
    run.add(Site(name, "deterministic", array.shape, names, arrays.snapshot(array)))
    return array


def factor(name: str, log_weight: Numbers, *, dims: Dims = None, likelihood: bool = False) -> None:
    """Add the sum of `log_weight` to the log joint.

    Args:
        name: unique within the model.
        log_weight: a number or an array.
        dims: the name of a dimension for each axis.
        likelihood: whether its elements are pointwise terms of the likelihood, for `log_likelihood` and LOO.

    Example:
        >>> model = ppl.model(lambda: ppl.factor("penalty", -(ppl.param("x", dist.Flat()) ** 2)))()
        >>> print(model.logp({"x": 3}))
        -9.0
    """
    run = current("factor")
    name, where = run.claim(name, "factor")
    if log_weight is None:
        raise ModelError(f"{where}: log_weight is None; pass a number or an array of them")
    value = arrays.snapshot(arrays.as_float(log_weight, where))
    site = run.add(Site(name, "factor", value.shape, as_names(dims, where), value, is_likelihood=bool(likelihood)))
    site.weights = checks.weights_of(None, site, run.context.kept.get(name))


def data(name: str, value: Numbers, *, dims: Dims = None) -> np.ndarray:
    """A list, array or column as a NumPy array with nothing missing, which the fit keeps in `constant_data`.

    Args:
        name: unique within the model.
        value: numbers in a list, an array, a column or a table.
        dims: the name of a dimension for each axis.

    Returns:
        The array, which can meet a parameter in arithmetic.

    Example:
        >>> ppl.model(lambda: ppl.data("x", [1, 2, 3], dims="row"))()
        Model <lambda>
          data  x  (row: 3)
    """
    run = current("data")
    name, where = run.claim(name, "data")
    if is_traced(value):
        raise ModelError(f"{where}: the value is traced; compute it with NumPy, or use ppl.deterministic")
    if value is None:
        raise ModelError(f"{where}: the value is None; check the column's name")
    site = Site(name, "data", (), as_names(dims, where))
    site.value = checks.complete(alignment.aligned_data(value, site, run), where)
    site.shape = site.value.shape
    run.add(site)
    return run.handler.data(site)


def dim(name: str, labels_or_size: Numbers) -> None:
    """Declare a dimension by its labels, in order, or by its size.

    Args:
        name: of the dimension.
        labels_or_size: distinct labels, or a whole number.

    Example:
        >>> ppl.model(lambda: (ppl.dim("g", ["u", "v"]), ppl.param("a", dist.Flat(), dims="g")))()
        Model <lambda>
          param  a  (g: 2)  Flat()
    """
    run = current("dim")
    where = f'dim("{name}")'
    check_name(name, "ppl.dim: a dimension's")
    if isinstance(labels_or_size, Integral):
        new = Dimension(whole_number(f"{where}: the size", labels_or_size, 0))
    else:
        codes, labels = factorized(labels_or_size, where)
        if len(labels) < len(codes):
            raise ModelError(
                f"{where}: the label {quoted(labels[np.bincount(codes) > 1])[0]} is repeated; list each label once, "
                "or use ppl.index for a column of group labels"
            )
        new = run.dimension(name, labels)._replace(is_declared=True)
    old = run.dimensions.setdefault(name, new)
    have_other_labels = old.labels is not None and new.labels is not None and not are_same(old.labels, new.labels)
    if old.size != new.size or have_other_labels:
        raise ModelError(f"{where}: it was declared before, with other labels or another size; declare it once")
    if old.labels is None:
        run.dimensions[name] = new


def index(name: str, labels: Numbers) -> np.ndarray:
    """The integer code of each row's label along a dimension, which is declared here if it is new.

    Labels take the order of an earlier `dim`, else that of the column's categories, else sorted order.

    Args:
        name: of the dimension.
        labels: one for each row.

    Returns:
        A NumPy array of codes, counted from 0.

    Example:
        >>> model = ppl.model(lambda: ppl.factor("sum", ppl.index("g", ["v", "u", "v"])))()
        >>> print(model.logp({}))
        2.0
    """
    run = current("index")
    where = f'index("{name}")'
    check_name(name, "ppl.index: a dimension's")
    rows, distinct = factorized(labels, where)  # each row's place among the distinct labels, and those
    checks.check_exact_labels(distinct, where)
    dimension = run.dimensions.get(name)
    if dimension is None:
        checks.check_distinct_labels(distinct, name)
        listed = categories(labels)
        levels = in_order(distinct) if listed is None else as_labels(listed, where)
        dimension = run.dimension(name, levels, RowLabels(rows, distinct))
    elif dimension.labels is None:  # it was declared by its size, so its labels are 0, 1, 2 and so on
        require_memory(8 * dimension.size, f"{where}: its labels", "check the size given to ppl.dim")
        dimension = dimension._replace(labels=as_labels(np.arange(dimension.size), where))

    if are_inexact(dimension.labels):
        codes = checked_positions(distinct, dimension.labels, where)[rows]
    else:
        codes = positions(distinct, dimension.labels)[rows]
    is_unknown = codes < 0
    if is_unknown.any():
        raise ModelError(
            f"{where}: the label {quoted(distinct[rows[is_unknown]])[0]}{at(first(is_unknown))} is not in that "
            f'dimension; declare every label first with ppl.dim("{name}", labels)'
        )
    run.dimensions[name] = dimension._replace(codes=(*dimension.codes, codes))
    return codes.copy()
