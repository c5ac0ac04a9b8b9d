"""A regression as numbers. The rewrites recognise one in a model, and the samplers read it."""
