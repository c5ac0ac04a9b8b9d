"""The samplers."""

from ppl.inference._chees import ChEES
from ppl.inference._hmc import HMC
from ppl.inference._nuts import NUTS

__all__ = ["HMC", "NUTS", "ChEES"]
