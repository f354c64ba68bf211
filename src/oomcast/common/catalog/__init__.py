"""Tables: cards, models, frameworks' keys, and English and Chinese text."""
