"""Tables: GPUs, models, frameworks' keys, and English and Chinese text."""
