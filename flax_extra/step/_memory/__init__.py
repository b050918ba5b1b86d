"""Rewrites a step so that it holds less: rematerialisation, and the output layer in blocks."""
