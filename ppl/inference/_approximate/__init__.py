"""Answers without a Markov chain: the mode, normal approximations, and the marginal likelihood."""
