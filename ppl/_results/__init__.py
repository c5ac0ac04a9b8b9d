"""The fit that ArviZ reads, and all that is done with one: diagnosing, predicting, saving."""
