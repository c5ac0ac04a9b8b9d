"""The unknowns that a fit lacks: their conditional given what was seen, and the likelihood with them integrated out."""
