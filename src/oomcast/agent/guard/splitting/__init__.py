"""Splits a batch into rows, and decides whether the job's loss allows that."""
