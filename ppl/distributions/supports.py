"""The sets of values a distribution can take. Give one to a `Distribution` of your own as its `support`.

`real` and `positive` are of single numbers; `simplex` and `ordered` are of vectors.

Example:
    >>> dist.supports.simplex
    <support: a vector of non-negative numbers that sum to 1>
"""

from ppl.distributions._supports import integers, interval, positive, real
from ppl.distributions._vector_supports import ordered, simplex

__all__ = ["integers", "interval", "ordered", "positive", "real", "simplex"]
