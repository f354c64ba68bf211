"""Verifies that the templates still describe the job, which may change at any step.

Templates are learned from a few steps. A job that then unfreezes layers, replaces its optimizer or
adds a term to its loss would make them wrong for the rest of the run.

- `checks` executes steps spread over the run, and compares each with its template. That finds any
  change that lasts, whatever caused it.
- `signs` and `odd_steps` look at every step for cheap signs of a change. They find it at once, and
  find some changes that do not last too.
- `counters` finds jobs that count their own passes, in which no pass may be skipped.
- `change_log` starts new templates at each change, and works out which skipped steps another
  launch must execute to find the step at which it began.
- `recovery` follows a job that changes because it has caught an OOM error.
- `rest_of_run` says whether the steps that there was no time for could be heavier.
"""
