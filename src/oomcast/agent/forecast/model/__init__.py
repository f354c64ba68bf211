"""Predicts the allocations of a batch that was not executed, from those that were."""
