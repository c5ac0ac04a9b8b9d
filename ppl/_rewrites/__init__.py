"""Exact rewrites of a model that make it quicker to sample. `interfaces` has their three kinds."""
