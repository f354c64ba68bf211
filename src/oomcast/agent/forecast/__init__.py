"""Step templates, and the replay of a whole run."""
