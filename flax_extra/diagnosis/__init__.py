"""Finds the phase, the rows and the line at which a run diverged."""
