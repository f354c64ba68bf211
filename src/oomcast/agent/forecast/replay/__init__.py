"""This package runs a whole job's allocations through the model of PyTorch's allocator.

The virtual GPU records requests, with no addresses and no memory limit. Whether they fit depends on
how the allocator caches and splits its blocks, and so on every request before them. Replay
therefore goes through every step of the run in order, including those that were never executed.

- schedule.py: the run's spans in their true order, each with its batch (`Schedule`).
- rank.py: one rank's pass over the schedule, against the GPU's limit (`Replay`). Start here.
- compiled_trace.py: a trace flattened into integers (`CompiledTrace`).
- executor.py: the inner loop, which feeds one of those to the allocators (`TraceExecutor`).
- repeats.py: the shortcut for a span that cached blocks can serve (`RepeatedSpans`).
- cache_copy.py: that shortcut's inner loop, on a flat copy of the cache (`CacheCopy`).
- breakdown.py: which tensors were alive at the peak or at the failure (`StepBreakdown`).
- margins.py: further replays under worse conditions, which show how sure the result is.
- shares.py: further replays with other shares for a rollout engine, which show those that fit.
- run_time.py: a pass over the same schedule that adds up its time.
- summary.py: a finished replay, turned into the records of a capture (`Summary`).

`forecast/record` builds the schedule, and `forecast/model` predicts the spans that were skipped.
"""
