"""This package spares an executed span most of a model's layers, since they repeat each other.

The first pass executes every layer, and shows which of them did just the same. In later passes
only the first and the last of those are executed. For each one between them, the same allocations,
frees and kernels are played from a tape, so the journal and the clock end up as if it had run.

- likeness.py: what must be equal for two layers, or two calls, to be expected to do the same.
- tapes.py: what one call of a layer did, in forward and in backward (`WatchedCall`).
- playback.py: a call that plays tapes in place of running the layer (`PlayedCall`).
- passes.py: one pass through the layers. It chooses between the two, and checks the result.
- inheritance.py: the groups that the trial of a fix takes from the job's first forecast.
- reuse.py: finds the job's layers, and keeps what has been learned (`LayerReuse`). Start here.
"""
