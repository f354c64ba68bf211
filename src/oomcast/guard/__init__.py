"""Makes a real job finish with the same training."""
