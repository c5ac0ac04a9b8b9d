"""Collapsed Gibbs sampling of linear mixed models (Papaspiliopoulos, Roberts and Zanella 2020)."""
