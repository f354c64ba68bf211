"""`make demo`: forecasts one job on a GPU where it fits, and on one where it does not."""

import shlex
import subprocess
import sys
import urllib.request
from pathlib import Path

from huggingface_hub import constants, hf_hub_url, try_to_load_from_cache

ROOT = Path(__file__).resolve().parent.parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCRIPT = "-- python examples/finetune.py --output_dir out --bf16 --num_train_epochs 1"
SCRIPT += " --per_device_train_batch_size 8"
BUNDLED = "--model SmolLM2-135M --lora 16 --batch 8 --length 768"
GPUS = (("4090", 0), ("4060", 1))  # with the exit code that each should give


def tokenizer_is_at_hand():
    if constants.HF_HUB_OFFLINE:
        return isinstance(try_to_load_from_cache(MODEL, "tokenizer.json"), str)
    try:
        urllib.request.urlopen(hf_hub_url(MODEL, "config.json"), timeout=10).close()
    except OSError:
        return False
    return True


def main():
    job = SCRIPT if tokenizer_is_at_hand() else BUNDLED
    if job is BUNDLED:
        print("The Hub cannot be reached, so a bundled model stands in for examples/finetune.py.")
    for gpu_spec, expected in GPUS:
        words = shlex.split(f"oomcast plan --gpu {gpu_spec} {job}")
        print(f"\n$ {shlex.join(words)}\n", flush=True)
        code = subprocess.run([sys.executable, "-m", *words], cwd=ROOT).returncode
        if code != expected:
            sys.exit(f"The demo expected exit code {expected}, and got {code}.")


if __name__ == "__main__":
    main()
