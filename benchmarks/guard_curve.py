"""SmolLM2-135M with LoRA for 30 steps, with ample memory and then guarded under a tight limit.

It runs on the virtual GPU, with real arithmetic in fp32, and takes several minutes.
"""

import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from guard import on_virtual  # noqa: E402

MODEL, STEPS, SHARE = "HuggingFaceTB/SmolLM2-135M", 30, 0.45


def train(guarded):
    import peft
    import torch
    import transformers
    from guard import jobs

    torch.manual_seed(0)
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(
        " ".join((ROOT / "LICENSE").read_text().split()), return_tensors="pt"
    ).input_ids[0]
    spans = zip(torch.randint(len(ids) - 64, (120,)), torch.randint(8, 40, (120,)), strict=True)
    rows = [{"ids": ids[start : start + length]} for start, length in spans]
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
    weights = sum(parameter.nbytes for parameter in model.parameters())
    settings = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1}
    settings |= {"optim": "adamw_torch", "learning_rate": 1e-3, "max_steps": STEPS, "rows": rows}
    with tempfile.TemporaryDirectory() as folder, jobs.listening(watch_only=not guarded) as events:
        trainer = jobs.make_trainer("text", model, folder, **settings)
        trainer.train()
    losses, resident = jobs.Outcome(trainer, [], events).losses, torch.cuda.memory_allocated()
    counts = next((e.counts for e in reversed(events) if hasattr(e, "counts")), {})
    return losses, max(resident, weights), torch.cuda.max_memory_allocated(), counts


def main():
    on_virtual.start()
    plain, resident, peak, _ = train(False)
    limit = resident + SHARE * (peak - resident)
    on_virtual.limit_to(limit)
    guarded, _, guarded_peak, counts = train(True)
    pairs = list(zip(plain, guarded, strict=True))
    for step, (first, second) in enumerate(pairs, 1):
        print(f"{step:3} {first:.6f} {second:.6f}")
    sizes = [f"{size / 2**20:.0f}" for size in (resident, peak, limit, guarded_peak)]
    print("MiB: {} between steps, {} unguarded, limit {}, {} guarded".format(*sizes))
    print("Steps that used each technique:", counts)
    print(f"Largest difference in loss: {max(abs(a - b) for a, b in pairs):.1e}")


if __name__ == "__main__":
    main()
