"""The expected value of an outcome: its mean, or the probability of each of its classes."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._language.interpreter import Site
from ppl._utils.errors import ModelError


def expected_value(site: Site, remedy: str) -> Array:
    """The expected value of an outcome in a running body, in the site's shape and then any axis of classes.

    It is NaN wherever the parameters are invalid, or leave the distribution no mean.
    """
    distribution = site.distribution
    classes = distribution._classes
    if not distribution._is_normalised:
        raise ModelError(f"{site.where}: {distribution!r} is improper, so it has no mean; {remedy}")
    try:
        value = distribution.mean if classes is None else distribution.probabilities
    except ModelError as error:
        raise ModelError(f"{site.where}: {error}; {remedy}") from error
    return jnp.broadcast_to(value, site.shape if classes is None else (*site.shape, classes))


def require_finite(site: Site, expected: np.ndarray, remedy: str) -> None:
    """Refuse a mean that does not exist, such as Cauchy's, or Student's with 1 degree of freedom or less."""
    if not np.isfinite(expected).all():
        raise ModelError(
            f"{site.where}: {site.family or 'it'} has no finite mean at some draws or rows, as when its tails are too "
            f"heavy, a parameter is invalid or an input is missing; drop any such rows, or {remedy}"
        )
