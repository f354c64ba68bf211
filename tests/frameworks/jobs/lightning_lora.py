"""LoRA on an 8B model under Lightning: lightning_lora.py [BATCH]."""

import json
import sys

import lightning
import peft
import torch
import transformers


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        model = transformers.AutoModelForCausalLM.from_pretrained("./Llama-3.1-8B")
        model.gradient_checkpointing_enable({"use_reentrant": False})
        self.model = peft.get_peft_model(model, peft.LoraConfig()).train()

    def training_step(self, batch):
        loss = self.model(**batch, labels=batch["input_ids"]).loss
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(weight for weight in self.parameters() if weight.requires_grad)


def collate(rows):
    return dict(tokenizer(rows, padding=True, return_tensors="pt"))


torch.manual_seed(0)  # Otherwise the peak may fall in step 1, before the optimizer has its state.
tokenizer = transformers.AutoTokenizer.from_pretrained("./Llama-3.1-8B")
with open("data/alpaca.jsonl") as file:
    texts = [json.loads(line)["output"] for line in file]
loader = torch.utils.data.DataLoader(texts, int([*sys.argv, 2][1]), True, collate_fn=collate)
options = {"max_epochs": 1, "accumulate_grad_batches": 4, "default_root_dir": "out"}
lightning.Trainer(precision="bf16-mixed", **options).fit(Module(), loader)
