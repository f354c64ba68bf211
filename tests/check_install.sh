#!/usr/bin/env bash
# Installs the last commit as a wheel, and from git with no C compiler, and uses each.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

check() { # NAME REQUIREMENT SUFFIX: the allocator's file must end in SUFFIX
    python3 -m venv "$1"
    "$1/bin/pip" install -q "$(grep '^torch==' "$root/constraints.txt")"
    "$1/bin/pip" install -q --no-cache-dir -c "$root/constraints.txt" "$2"
    export PATH="$work/$1/bin:$PATH"
    python -c "import oomcast.common.allocator.core as core; assert core.__file__.endswith('$3')"
    oomcast plan --gpu 4090 --model SmolLM2-135M --lora 16 --html plan.html | grep FITS
    oomcast explain examples/crash.log --json - | grep -m1 '"id"'
    oomcast scan examples/chat.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct | sed -n 1,2p
    echo "$1: ok"
}

git clone -q "$root" clone
cp -r clone/examples .
"$root/.venv/bin/python" -m build --outdir dist clone >build.log 2>&1 # the wheel, from the sdist
(check wheel "$(echo dist/*.whl)[recipes]" .so)
(CC=false check git "oomcast[recipes] @ git+file://localhost$root" .py)
