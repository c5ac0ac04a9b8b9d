"""Score a model: the pointwise likelihood, leave-one-out, cross-validation and the evidence."""
