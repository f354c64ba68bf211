"""Know before you start whether a fine-tuning job fits, and never lose one to CUDA OOM."""

__version__ = "0.1.0"
