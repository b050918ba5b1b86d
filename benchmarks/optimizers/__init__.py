"""AdamW, Muon and `auto_singd` on real data: a race, and a count of the runs that diverge."""
