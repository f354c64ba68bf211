"""Forecasts a whole run from a few executed steps.

`data` reads the job's batches ahead of it.
`record` decides which steps are executed on the virtual GPU, and records their allocations.
`layers` spares those steps the layers of a model that only repeat others.
`model` fits templates to those, which predict the allocations of every other batch.
`verify` checks that they still hold as the job goes on, and finds the step at which it changed.
`replay` runs all the steps, in their true order, through the model of PyTorch's allocator.
"""
