"""Renders results for the terminal, JSON, HTML and PyTorch's snapshot viewer."""
