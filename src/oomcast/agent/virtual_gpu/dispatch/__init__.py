"""Intercepts every operator, skips its arithmetic and records what it allocates."""
