"""`ppl.effect` and its plot: what a column does to the average of an expected outcome."""
