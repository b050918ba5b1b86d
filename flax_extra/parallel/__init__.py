"""Device placement and agreement between processes. The loops use it; it has no public names."""
