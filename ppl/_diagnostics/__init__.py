"""What may be wrong with a fit, and why."""
