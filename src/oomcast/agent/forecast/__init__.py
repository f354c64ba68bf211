"""Forecasts a whole run from a few executed steps.

`record` decides which steps are executed on the virtual GPU, and records their allocations.
`model` fits templates to those, which predict the allocations of every other batch.
`replay` runs all the steps, in their true order, through the model of PyTorch's allocator.
"""
