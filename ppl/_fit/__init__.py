"""The fit that ArviZ reads: building one, replaying a body at its draws, saving and loading."""
