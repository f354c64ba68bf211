"""The techniques that save memory without changing the gradient."""
