"""Recognise a linear mixed model, from the linear form of its mean with every normal prior non-centred."""

from ppl._rewrites.mixed.recognition import mixed_model

__all__ = ["mixed_model"]
