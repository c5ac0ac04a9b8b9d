"""Rewrites of a likelihood of many rows."""
