"""Plumbing that knows no model: arrays, labels, errors, warnings, memory, threads and the versions of ArviZ."""
