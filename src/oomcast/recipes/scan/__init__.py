"""The half of `scan` that needs transformers: it is sent samples, and answers with lengths."""
