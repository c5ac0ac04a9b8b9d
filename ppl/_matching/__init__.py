"""New data against a fit: labels, new levels, and the test of what a body does with its rows."""
