"""Times flax_extra beside what its users would otherwise run. One module holds one row."""
