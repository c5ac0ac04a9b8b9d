"""The sets of values a distribution can take. Give one to a `Distribution` of your own as its `support`."""

from ppl.distributions._supports import integers, interval, positive, real
from ppl.distributions._vector_supports import ordered, simplex

__all__ = ["integers", "interval", "ordered", "positive", "real", "simplex"]
