"""Benchmarks and long validations. Run each with `python -m benchmarks.NAME`."""
