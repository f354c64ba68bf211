"""The child process of `scan`, which needs transformers. It turns samples into lengths."""
