"""Times `oomcast scan` against the bare tokenizer, and shows that its memory stays flat.

python benchmarks/scan_speed.py [--rows 1000000] [--model NAME]

The bare tokenizer gets the easy half: its texts are already through the chat template, and it
only calls `tokenizer(texts)` on a thousand at a time. `scan` starts from the JSON.
"""

import argparse
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BARE = """
import itertools, sys, transformers
tokenizer, total = transformers.AutoTokenizer.from_pretrained(sys.argv[2]), 0
with open(sys.argv[1], encoding="utf-8") as file:
    while texts := [line[:-1].replace("\\t", "\\n") for line in itertools.islice(file, 1000)]:
        total += sum(map(len, tokenizer(texts, add_special_tokens=False)["input_ids"]))
print(total)
"""
TEMPLATE = """
import sys, transformers
chat = [{"role": "user", "content": "{0}"}, {"role": "assistant", "content": "{1}"}]
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
print(tokenizer.apply_chat_template(chat, tokenize=False), end="")
"""
ENGLISH = (
    "the of and to in is that for it as with was on be by at this have from or one had not but "
    "memory training model gradient sample answer explain describe between because different "
    "important following question example number people system 2024 17 however, first. why?"
)
CHINESE = "的 我们 一个 可以 模型 训练 显存 数据 问题 回答 因为 所以 如何 使用 重要 ， 。"


def write_data(folder, rows, template):
    """Alpaca rows of log-normal length, one in ten in Chinese."""
    rng = random.Random(0)
    english = rng.choices(ENGLISH.split(), k=10**5)
    chinese = rng.choices(CHINESE.split(), k=10**5)
    data, texts = folder / f"{rows}.jsonl", folder / f"{rows}.txt"
    with data.open("w", encoding="utf-8") as first, texts.open("w", encoding="utf-8") as second:
        for index in range(rows):
            words, gap = (english, " ") if index % 10 else (chinese, "")
            start, size = rng.randrange(90_000), 2 + int(rng.lognormvariate(3.6, 0.8))
            pair = [
                gap.join(words[start - 12 : start]) or "a",
                gap.join(words[start : start + size]),
            ]
            row = {"instruction": pair[0], "input": "", "output": pair[1]}
            first.write(json.dumps(row, ensure_ascii=False) + "\n")
            second.write(template.format(*pair).replace("\n", "\t") + "\n")
    return data, texts


def tree(pid):
    tasks = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for task in tasks for child in task.read_text().split()]
    return [pid, *itertools.chain.from_iterable(map(tree, children))]


def resident(pid):
    try:
        pages = [Path(f"/proc/{each}/statm").read_text().split()[1] for each in tree(pid)]
    except OSError:
        return 0
    return sum(map(int, pages)) * os.sysconf("SC_PAGE_SIZE")


def measure(label, *words):
    """Returns the output, and the seconds on the clock and of CPU."""
    with tempfile.TemporaryFile("w+") as output:
        before, start, peak = os.times(), time.perf_counter(), 0
        process = subprocess.Popen([sys.executable, *map(str, words)], stdout=output)
        while process.poll() is None:
            peak = max(peak, resident(process.pid))
            time.sleep(0.1)
        wall, cpu = time.perf_counter() - start, sum(os.times()[2:4]) - sum(before[2:4])
        if process.returncode:
            sys.exit(f"{label} failed")
        print(f"{label:<24}{wall:7.1f} s{cpu:7.1f} s of CPU{peak / 2**20:7.0f} MiB", flush=True)
        output.seek(0)
        return json.load(output), wall, cpu


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    template = subprocess.check_output([sys.executable, "-c", TEMPLATE, options.model], text=True)
    scan = ["-m", "oomcast", "scan", "--model", options.model, "--json", "-"]
    with tempfile.TemporaryDirectory() as folder:
        tenth, _ = write_data(Path(folder), options.rows // 10, template)
        data, texts = write_data(Path(folder), options.rows, template)
        measure(f"scan, {options.rows // 10:,} rows", *scan, tenth)
        found, wall, cpu = measure(f"scan, {options.rows:,} rows", *scan, data)
        total, bare_wall, bare_cpu = measure("bare tokenizer", "-c", BARE, texts, options.model)
    assert found["lengths"]["total"] == total, (found["lengths"]["total"], total)
    print(f"Both counted {total:,} tokens.")
    print(f"scan / bare: {wall / bare_wall:.2f} on the clock, {cpu / bare_cpu:.2f} in CPU time")


if __name__ == "__main__":
    main()
