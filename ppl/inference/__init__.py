"""The samplers."""

from ppl.inference._samplers import HMC, NUTS, ChEES, Gibbs

__all__ = ["HMC", "NUTS", "ChEES", "Gibbs"]
