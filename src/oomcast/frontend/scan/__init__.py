"""Measures a dataset in tokens, and finds the rows that are dangerous to train on."""
