"""Warm-up: one `Adaptor`, with one state, from the starting points to the last adaptation window."""
