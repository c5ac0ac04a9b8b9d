"""Reparameterisations that un-centre a prior as far as the data leaves it uncertain."""
