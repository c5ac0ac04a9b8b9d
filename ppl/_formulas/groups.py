"""Group terms, such as `(1 + x | g)`: effects for each level, drawn from a population that is learnt."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from ppl._formulas.algebra import GroupTerm, term_label
from ppl._formulas.coding import design_matrix
from ppl._formulas.combinations import group_labels
from ppl._formulas.covariance import DEGREES, group_covariance, report_covariance
from ppl._formulas.names import as_name, declare_terms, restate
from ppl._formulas.priors import Priors
from ppl._formulas.variables import Variables
from ppl._language.kept import kept
from ppl._language.statements import deterministic, index, param
from ppl._utils.arrays import Tensor
from ppl._utils.errors import ModelError
from ppl.distributions import HalfStudentT, MultivariateNormal, Normal

_MAX_EFFECTS = 100  # of one level. So many have about 5,000 correlations


def group_effects(groups: Sequence[GroupTerm], variables: Variables, priors: Priors) -> Iterator[Tensor]:
    """Declare the parameters of each term, and give what it adds to each row. A second term for g is named g_2."""
    counts = Counter[str]()
    for group in groups:
        factor = term_label(group.factor)
        counts[factor] += 1
        key = factor if counts[factor] == 1 else f"{factor}_{counts[factor]}"
        yield _group_effect(group, key, variables, priors)


def _group_effect(group: GroupTerm, key: str, variables: Variables, priors: Priors) -> Tensor:
    """Declare the parameters of one group term under this key, and return what it adds to each row.

    There are three cases: an intercept alone, correlated effects, and independent ones. Correlated effects are sampled
    for transformed columns, and reported for the columns as they are.
    """
    prefix = as_name(f"{variables.name}.{key}")
    level_dim = as_name(term_label(group.factor))
    codes = index(level_dim, group_labels(group.factor, variables))
    sd_prior = priors.of(f"{key}.sd")
    is_intercept_alone = group.terms == ((),)
    if is_intercept_alone:
        sd = param(f"{prefix}.sd", sd_prior or HalfStudentT(DEGREES, priors.scale))
        return param(f"{prefix}.effect", Normal(0, sd), dims=level_dim)[codes]
    design = design_matrix(group.terms, variables)
    term_dim = declare_terms(prefix, design.labels)
    if group.is_correlated and len(design.labels) > 1:
        if len(design.labels) > _MAX_EFFECTS:
            raise ModelError(
                f"each level of {key!r} would have {len(design.labels):,} correlated effects, and the limit is "
                f"{_MAX_EFFECTS}; write (1 | g) + (1 | g:f) in place of (f | g)"
            )
        covariance = group_covariance(prefix, design, priors.scale, sd_prior, priors.of(f"{key}.corr"))
        transform = covariance.transform
        prior = MultivariateNormal(0, chol=covariance.root)
        sampled = param(f"{prefix}.standard_effect", prior, dims=(level_dim, f"{prefix}.basis_term"))
        restate(f"{prefix}.standard_effect", [f"{prefix}.effect"], partial(_standardised, transform))
        effects = deterministic(f"{prefix}.effect", sampled @ transform.T, dims=(level_dim, term_dim))
        report_covariance(prefix, covariance, design.labels)
        columns = design.values @ transform
    else:
        columns = design.values
        sizes = kept(f"{prefix}.sizes", lambda: _root_mean_squares(columns), only_shapes_priors=True)
        sd = param(f"{prefix}.sd", sd_prior or HalfStudentT(DEGREES, priors.scale / sizes), dims=term_dim)
        effects = param(f"{prefix}.effect", Normal(0, sd), dims=(level_dim, term_dim))
        sampled = effects
    parts = [sampled[codes, place] * column for place, column in enumerate(columns.T)]
    # The design holds a stand-in for an imputed predictor, and a correction is the true column less that.
    parts += [effects[codes, place] * correction for place, correction in design.corrections.items()]
    return sum(parts[1:], parts[0])


def _root_mean_squares(columns: np.ndarray) -> np.ndarray:
    """The root mean square of each column, or 1 for a column of zeros."""
    return np.where(columns.any(0), np.mean(columns**2, 0) ** 0.5, 1)


def _standardised(transform: np.ndarray, effects: np.ndarray) -> np.ndarray:
    """The draws of the sampled effects, from those that are reported."""
    return effects @ np.linalg.inv(transform).T
