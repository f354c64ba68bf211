"""Fake GPU tensors: CPU tensors with real shapes, and with storage that is never touched."""
