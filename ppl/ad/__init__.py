"""Gradients: the backends that compute them, the choice between those, and checks."""

from ppl.ad._backends import Backend, Forward, Reverse, set_chunk_size
from ppl.ad._checks import check_gradient, verify_gradient
from ppl.ad._external import external
from ppl.ad._gradient import gradient, project
from ppl.ad._selection import get_backend, set_backend, set_safe, using

__all__ = [
    "Backend",
    "Forward",
    "Reverse",
    "check_gradient",
    "external",
    "get_backend",
    "gradient",
    "project",
    "set_backend",
    "set_chunk_size",
    "set_safe",
    "using",
    "verify_gradient",
]
