"""Records what the installed oomcast releases, for `test_released.py` to hold later ones to.

    cd tests && python -m released.freeze NAME

It writes the folder `tests/released/NAME`, which is never edited afterwards. Paths of the machine
are replaced in the captures before their reports are made.
"""

import json
import os
import re
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path

from released import interface

from oomcast.common.messages import MESSAGES

PLAN = "plan --gpu 4090 --memory-limit 200MiB"
RUN = "run --virtual-gpu 4090 --memory-limit 200MiB"
CAPTURES = {
    "plan-long-batch": f"{PLAN} --set optimizer=adamw_torch --max batch -- python job.py long",
    "plan-leak": f"{PLAN} -- python job.py leak",
    "plan-crash": f"{PLAN} -- python job.py crash",
    "plan-guard": f"{PLAN} --guard -- python job.py long",
    "plan-sharded": "plan --gpu 2x4090 --model Qwen2.5-0.5B --parallel zero3 --offload optimizer",
    "run-guarded": f"{RUN} -- python job.py long",
    "run-leak": f"{RUN} --watch-only -- python job.py leak",
    "run-skipped": f"{RUN} --skip-rows -- python job.py huge",
    "run-stopped": f"{RUN} -- python job.py huge",
}
# The messages of these areas can be stored in a capture. The others are only ever printed.
STORED = "findings fixes forecast futile guard launch plan question ranks virtual"


def without_local_paths(text, folder):
    text = text.replace(sysconfig.get_path("purelib"), "/venv/site-packages")
    text = text.replace(sysconfig.get_path("stdlib"), "/python").replace(sys.prefix, "/venv")
    text = re.sub(r"/[\w./-]*/src/oomcast", "/venv/site-packages/oomcast", text)
    return re.sub(r"/tmp/oomcast-\w+", "/scratch", text.replace(folder, "/job"))


def freeze_capture(name, target):
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(Path(__file__).with_name("job.py"), folder)
        command, *words = CAPTURES[name].split()
        done = interface.run(command, "--capture", "capture", *words, cwd=folder)
        capture = without_local_paths(Path(folder, "capture").read_text("utf-8"), folder)
    (target / f"{name}.jsonl").write_text(capture, "utf-8")

    def report(*words):
        return interface.run("report", f"{name}.jsonl", *words, cwd=target).stdout

    expected = {"command": CAPTURES[name], "exit_code": done.returncode}
    expected |= {"json": json.loads(report("--json", "-")), "terminal": report().splitlines()}
    write(target / f"{name}.json", expected)


def write(path, value):
    path.write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n", "utf-8")


def main():
    os.environ |= {"OOMCAST_LANG": "en", "COLUMNS": "200"}
    target = Path(__file__).with_name(sys.argv[1])
    target.mkdir()
    for name in CAPTURES:
        freeze_capture(name, target)
    with tempfile.TemporaryDirectory() as folder:
        answers = interface.answers(folder)
    stored = {
        id: " ".join(interface.message_fields(sentences[0]))
        for id, sentences in sorted(MESSAGES.items())
        if id.partition(".")[0] in STORED.split()
    }
    found = {"flags": interface.flags(), "signatures": interface.signatures()}
    write(target / "interface.json", found | {"answers": answers, "messages": stored})


if __name__ == "__main__":
    main()
