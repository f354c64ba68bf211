"""What `plan` and `explain` both know about fixing a job that runs out of memory.

Each command describes the job as a `JobFacts`: `plan` from a forecast, and `explain` from a log.
From those facts, `table` says what may help, `differences` whether it changes this job's training,
and `futile` what will not help. `writing` puts a change into the framework's own keys.
"""
