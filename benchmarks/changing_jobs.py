"""Forecasts of jobs that change in random ways at random steps, against executing every step.

python benchmarks/changing_jobs.py [COUNT [FIRST_SEED]]      (200 jobs unless told)
"""

import sys
import tempfile
from pathlib import Path

from oomcast.common.capture.memory import Coverage

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
import random_jobs
from job_server import JobServer


def main(count: int = 200, first: int = 0) -> bool:
    matches = false_fits = failing = launches = executed = steps = 0
    with tempfile.TemporaryDirectory() as folder, JobServer(folder) as server:
        for seed in range(first, first + count):
            captures = random_jobs.compare(server.forecast, seed)
            ours, truth = map(random_jobs.outcome, captures)
            matches += ours.matches(truth)
            false_fits += truth.verdict == "oom" and ours.verdict in ("fits", "tight")
            failing += truth.verdict == "oom"
            coverage = captures[0].last(Coverage)
            launches += captures[0].launches
            executed, steps = executed + coverage.executed, steps + coverage.steps
            if not ours.matches(truth):
                job, options = random_jobs.draw_job(seed)
                options["lengths"] = options["lengths"][:3]
                print(f"seed {seed}: {ours}, but {truth}\n  {job} {options}", flush=True)
    print(f"{matches} of {count} agree. {failing} run out of memory; {false_fits} false fits.")
    print(
        f"{launches / count:.1f} launches a job. The last executed {executed / steps:.0%} of steps."
    )
    return matches == count


if __name__ == "__main__":
    sys.exit(0 if main(*map(int, sys.argv[1:])) else 1)
