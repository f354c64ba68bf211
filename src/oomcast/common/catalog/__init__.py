"""Tables of facts: GPUs, models, settings, frameworks, and the options of the built-in recipe."""
