"""A quadratic in place of a tall regression's likelihood, with the exact density to accept or reject each draw."""
