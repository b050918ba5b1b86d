"""Checks an accelerator's results against a CPU's, and races three models on it."""
