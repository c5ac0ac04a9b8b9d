"""The samplers."""

from ppl.inference._samplers import HMC, NUTS, ChEES

__all__ = ["HMC", "NUTS", "ChEES"]
