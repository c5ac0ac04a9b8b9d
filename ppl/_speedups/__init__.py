"""Ways to run a graph more quickly, with the same result. The rewrites and the samplers both use them."""
