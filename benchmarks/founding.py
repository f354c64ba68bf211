"""Forecasts each failure in examples/founding, as far as its first fix, and prints the report.

    python benchmarks/founding.py [REGEX]

The commands are those in examples/README.md. Exits 0 if each job fails and then gets a fix.
"""

import re
import shlex
import sys
import time
from pathlib import Path

from oomcast.common.capture.advice import Fix
from oomcast.frontend.plan.answer import Question, plan
from oomcast.frontend.report.plan_live import Live

ROOT = Path(__file__).resolve().parents[1]
COMMAND = re.compile(r"^oomcast plan --gpu (\S+) -- (.*founding/.*)$", re.MULTILINE)


class Timed(Live):
    wait = None

    def verdict(self, result):
        super().verdict(result)
        self.judged = time.monotonic()

    def found(self, record):
        super().found(record)
        if isinstance(record, Fix):
            self.wait = time.monotonic() - self.judged


def main():
    waits = []
    for gpu, command in COMMAND.findall((ROOT / "examples" / "README.md").read_text()):
        if re.search("".join(sys.argv[1:]), command):
            print(f"\n$ oomcast plan --gpu {gpu} -- {command}\n", flush=True)
            with Timed("en") as live:
                plan(Question(shlex.split(command), gpu=gpu, cwd=str(ROOT), max_fixes=1), live)
            waits.append(live.wait)
    print("\nSeconds from verdict to first fix:", [wait and round(wait) for wait in waits])
    sys.exit(0 if waits and all(waits) else 1)


if __name__ == "__main__":
    main()
