"""`ppl.terms`: the parameters of a formula, their priors, and the linear predictor that they make."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from ppl._arrays import Numbers, Tensor, as_float, is_traced
from ppl._errors import ModelError, brief, label_text, some
from ppl._formulas.coding import Matrix, design_matrix, orthonormalising
from ppl._formulas.parsing import Formula, Group, label, parse, term_label
from ppl._formulas.variables import Variables, as_name, fitted_labels, kept
from ppl._labels import factorized, in_order
from ppl._model.dimensions import check_name
from ppl._model.interpreter import current
from ppl._model.statements import deterministic, dim, index, param
from ppl._spline import curve
from ppl.distributions import Distribution, HalfStudentT, LKJCholesky, MultivariateNormal, Normal

if TYPE_CHECKING:
    from narwhals.typing import IntoDataFrame

_DEGREES, _LKJ = 3, 1  # of the default priors on a group's scales and correlations


def terms(
    name: str,
    formula: str,
    data: "IntoDataFrame | Mapping[str, Numbers]",
    *,
    scale: Numbers,
    centre: Numbers = 0,
    priors: Mapping[str, Distribution] | None = None,
) -> Tensor:
    """A linear predictor from a formula. It declares the parameters, and the fit keeps the coding for new rows.

    The coefficients are `name.b`, along `name.term`. A group g has `name.g.effect`, `name.g.sd` and `name.g.corr`.

    Args:
        name: what the names of its sites start with.
        formula: a right-hand side in lme4's notation, such as "x * arm + s(age) + (1 + x | clinic)".
        data: a pandas or polars DataFrame, or a dict of columns.
        scale, centre: roughly how far the result varies and where it lies, besides any offset. They set weak priors
            that do not depend on the predictors' units or origins.
        priors: distributions in the data's units, by term or by coefficient; and for a group g, "g.sd" and "g.corr".

    Returns:
        A value for each row.

    Example:
        >>> table = {"dose": [1, 2, 4, 8], "arm": ["a", "b", "b", "a"]}
        >>> model = ppl.model(lambda: ppl.terms("mu", "np.log(dose) + arm", table, scale=2))()
        >>> ppl.prior_predictive(model, seed=1).prior["mu.term"].values.tolist()
        ['Intercept', 'np.log(dose)', 'arm[T.b]']
    """
    current("terms")
    check_name(name, "ppl.terms: the")
    try:
        if not isinstance(formula, str):
            raise ModelError(f'the formula must be text, such as "x + (1 | g)", not {brief(formula)}')
        return _Predictor(name, Variables(name, data), scale, centre, priors or {}).of(parse(formula))
    except ModelError as error:
        error.args = (f'terms("{name}"): {error}',)
        raise


def _one_number(value: Any, what: str, least: float) -> Any:
    number = as_float(value, what)
    if number.ndim or not (is_traced(number) or least < number < np.inf):
        raise ModelError(f"{what} must be one {'positive' if least == 0 else 'finite'} number, not {brief(value)}")
    return number


class _Predictor:
    def __init__(self, name: str, variables: Variables, scale: Any, centre: Any, priors: Mapping[str, Any]) -> None:
        if not isinstance(priors, Mapping):
            raise ModelError(f"priors must be a dict of distributions by term, not {brief(priors)}")
        self._name, self._variables, self._priors = name, variables, priors
        self._scale, self._centre = _one_number(scale, "scale", 0), _one_number(centre, "centre", -np.inf)
        self._keys: list[str] = []  # that `priors` may have
        self._groups: list[str] = []

    def of(self, formula: Formula) -> Tensor:
        parts = [self._fixed(design_matrix(formula.fixed, self._variables))] if formula.fixed else []
        parts += [self._group(group) for group in formula.groups]
        parts += [self._smooth(smooth) for smooth in formula.smooths]
        parts += [self._variables.numbers(each, self._variables.evaluated(each)) for each in formula.offsets]
        if unknown := [key for key in self._priors if key not in self._keys]:
            raise ModelError(
                f"priors names {unknown[0]!r}, but it can name only {some(map(repr, dict.fromkeys(self._keys)), 20)}"
            )
        return sum(parts[1:], parts[0]) if parts else np.zeros(self._variables.rows)

    def _prior(self, key: str) -> Any:
        self._keys.append(key)
        return self._priors.get(key)

    def _declare_terms(self, prefix: str, labels: list[str]) -> str:
        name, fitted = f"{prefix}.term", fitted_labels(f"{prefix}.term")
        if fitted is not None and list(fitted) != labels:
            raise ModelError(f"it has the terms {some(labels)}, but {some(fitted)} were fitted; use the fitted formula")
        dim(name, labels)
        return name

    def _fixed(self, matrix: Matrix) -> Tensor:
        """Coefficients with a prior of the user's are parameters as they are. The others are made of standard ones."""
        name, term = self._name, self._declare_terms(self._name, matrix.labels)
        keys = [own if self._prior(own) else whole for own, whole in zip(matrix.labels, matrix.terms, strict=True)]
        is_given = np.array([self._prior(key) is not None for key in keys])
        # A default intercept is the level at the predictors' means, so that its prior holds whatever their origins.
        is_centred = matrix.terms[0] == "Intercept" and not is_given[0]
        means = kept(f"{name}.means", lambda: matrix.values.mean(0) * is_centred * (np.arange(len(keys)) > 0))
        columns, values, parts, places = matrix.values - means, [], [], []
        if not is_given.all():
            own = columns[:, ~is_given] if is_given.any() else columns
            transform = kept(f"{name}.basis", lambda: orthonormalising(own))
            basis = own @ transform
            standard = param(
                f"{name}.standard_b", Normal(self._centre * kept(f"{name}.level", lambda: basis.mean(0)), self._scale)
            )
            values.append(transform @ standard)
            parts.append(basis @ standard)
            places += np.flatnonzero(~is_given).tolist()
        for key in dict.fromkeys(key for key, flag in zip(keys, is_given, strict=True) if flag):
            which = [place for place, each in enumerate(keys) if each == key]
            values.append(param(as_name(f"{name}.b.{key}"), self._priors[key], shape=len(which)))
            parts.append(columns[:, which] @ values[-1])
            places += which
        centred = jnp.concatenate(values)[np.argsort(places)]
        deterministic(f"{name}.b", centred - (np.arange(len(keys)) == 0) * (means @ centred), dims=term)
        return sum(parts[1:], parts[0])

    def _group(self, group: Group) -> Tensor:
        factor = term_label(group.factor)
        self._groups.append(factor)
        key = factor if (count := self._groups.count(factor)) == 1 else f"{factor}_{count}"
        prefix, level = as_name(f"{self._name}.{key}"), as_name(factor)
        codes = index(level, self._combined([self._variables.labels(variable) for variable in group.factor]))
        given = self._prior(f"{key}.sd")
        if group.terms == ((),):
            sd = param(f"{prefix}.sd", given or HalfStudentT(_DEGREES, self._scale))
            return param(f"{prefix}.effect", Normal(0, sd), dims=level)[codes]
        matrix = design_matrix(group.terms, self._variables)
        columns, term = matrix.values, self._declare_terms(prefix, matrix.labels)
        if group.is_correlated and len(matrix.labels) > 1:
            effects, columns = self._correlated(prefix, key, columns, given, (level, term))
        else:
            sizes = kept(f"{prefix}.sizes", lambda: np.where(columns.any(0), np.mean(columns**2, 0) ** 0.5, 1))
            sd = param(f"{prefix}.sd", given or HalfStudentT(_DEGREES, self._scale / sizes), dims=term)
            effects = param(f"{prefix}.effect", Normal(0, sd), dims=(level, term))
        slopes = [effects[codes, place] * column for place, column in enumerate(columns.T)]
        return sum(slopes[1:], slopes[0])

    def _correlated(
        self, prefix: str, key: str, columns: np.ndarray, given: Any, dims: tuple[str, str]
    ) -> tuple[Tensor, np.ndarray]:
        """Effects, and their columns.

        Default priors are for orthonormal columns; the results are in the data's units.
        """
        size, term, correlation = columns.shape[1], dims[1], self._prior(f"{key}.corr")
        transform = np.eye(size) if given else kept(f"{prefix}.basis", lambda: orthonormalising(columns))
        sd = param(f"{prefix}.standard_sd", given or HalfStudentT(_DEGREES, self._scale), shape=size)
        root = sd[:, None] * param(f"{prefix}.standard_root", correlation or LKJCholesky(size, _LKJ))
        effects = param(
            f"{prefix}.standard_effect", MultivariateNormal(0, chol=root), dims=(dims[0], f"{prefix}.basis_term")
        )
        deterministic(f"{prefix}.effect", effects @ transform.T, dims=dims)
        root = transform @ root
        sd = deterministic(f"{prefix}.sd", jnp.linalg.norm(root, axis=1), dims=term)
        dim(f"{term}_2", current("terms").dimensions.labels[term])
        deterministic(f"{prefix}.corr", root @ root.T / (sd[:, None] * sd), dims=(term, f"{term}_2"))
        return effects, columns @ transform

    @staticmethod
    def _combined(columns: list[Any]) -> Any:
        """One column of labels for the combinations of several, such as "north:3"."""
        import pandas as pd

        if len(columns) == 1:
            return columns[0]
        codes, labels = zip(*(factorized(column, "") for column in columns), strict=True)
        rows, cells = pd.MultiIndex.from_arrays(codes).factorize()
        texts = [[_part_of_a_label(each) for each in distinct] for distinct in labels]
        names = pd.Index([":".join(own[code] for own, code in zip(texts, cell, strict=True)) for cell in cells], object)
        return pd.Categorical.from_codes(rows, names).reorder_categories(in_order(names))

    def _smooth(self, variable: str) -> Tensor:
        smooth, name = self._variables.evaluated(variable), as_name(f"{self._name}.{label(variable)}")
        x, (factor, by) = self._variables.source(smooth.x)[1], self._variables.source(smooth.by)
        return curve(name, x, self._scale, smooth.size, by, as_name(factor or f"{name}.by"))


def _part_of_a_label(value: Any) -> str:
    """Whole floats read as integers do, and a colon is quoted, so that equal text means the same combination."""
    text = label_text(int(value) if isinstance(value, float) and value.is_integer() else value)
    return repr(text) if ":" in text or text.startswith(("'", '"')) else text
