"""Simulate from a model, from its priors or at the draws of a fit, and average what it expects."""
