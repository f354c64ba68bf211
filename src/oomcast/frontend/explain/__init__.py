"""`oomcast explain`: diagnoses a crash from its log or memory snapshot. Start at `inputs`."""
