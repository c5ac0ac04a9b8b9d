"""Gaussian processes: covariance functions, and a latent process as a submodel."""

from ppl.gp._covariances import ExpQuad, Matern, Periodic
from ppl.gp._latent import latent

__all__ = ["ExpQuad", "Matern", "Periodic", "latent"]
