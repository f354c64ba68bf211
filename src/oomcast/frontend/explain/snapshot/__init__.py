"""Reads and analyses a PyTorch memory snapshot."""
