"""A job with a deep model, which writes down all that reaches the journal and the clock."""

import copy
import gc
import importlib
import json

import torch
import transformers

LAYERS = 12
SIZES = {
    "vocab_size": 1000,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "use_cache": False,
    "pad_token_id": 0,
}
FAMILIES = {
    "gemma2": {"sliding_window": 100},  # Every other layer has the window.
    "qwen2": {"use_sliding_window": True, "sliding_window": 100, "max_window_layers": 6},
    "mixtral": {"num_local_experts": 4},
    "bert": {"is_decoder": True},
}
LENGTHS = (64, 128, 75, 64)  # The third batch is padded.


def follow_the_gpu():
    """Returns a dict that will hold each event and each span's time, and count played layers."""
    machine = importlib.import_module("oomcast.agent.virtual_gpu.machine").machine
    played = importlib.import_module("oomcast.agent.forecast.layers.playback").PlayedCall
    seen, numbers = {"events": [], "times": [], "played": 0}, {}
    events, times, run = machine.journal.drain, machine.clock.drain, played.run

    def drain_events():
        drained, freed = events(), []
        for code, made in drained:
            if code == 1:
                freed.append(numbers.get(made, -1))
                continue
            seen["events"] += sorted(freed)  # The order of adjacent frees makes no difference.
            freed.clear()
            if code == 0:
                numbers[made] = len(numbers)
                seen["events"].append([made.size, made.op, made.shape, made.site, made.module])
        seen["events"] += sorted(freed)
        return drained

    def drain_times():
        seen["times"].append(times())
        return seen["times"][-1]

    def count(*args):
        seen["played"] += 1
        return run(*args)

    machine.journal.drain, machine.clock.drain, played.run = drain_events, drain_times, count
    return seen


def deep(
    folder,
    family="llama",
    lora=False,
    reentrant=None,
    mixed=False,
    change=None,
    odd=None,
    **settings,
):
    """Takes two steps of two micro-batches. A `change` comes with the third micro-batch.

    The `odd` layer does other work, which none of its own settings shows.
    """
    seen = follow_the_gpu()
    config = transformers.AutoConfig.for_model(
        family, **SIZES | FAMILIES.get(family, {}) | settings
    )
    model = transformers.AutoModelForCausalLM.from_config(config).cuda().train()
    layers = next(each for each in model.modules() if isinstance(each, torch.nn.ModuleList))
    if odd is not None:
        layers[odd].self_attn.config = copy.copy(config)
        layers[odd].self_attn.config._attn_implementation = "eager"
    if not mixed:
        model.bfloat16()
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    if lora:
        peft = importlib.import_module("peft")
        adapter = peft.LoraConfig(target_modules="all-linear", lora_dropout=0.1)
        model = peft.get_peft_model(model, adapter)
    optimizer, kept = torch.optim.AdamW(model.parameters()), []
    for number, length in enumerate(LENGTHS):
        ids = torch.full((2, length), 7).cuda()
        mask = torch.arange(length) < torch.tensor([[length], [length - 9 * (number == 2)]])
        now = change if number >= 2 else None
        if number == 2:
            alter(change, layers, kept)
        with torch.autocast("cuda", torch.bfloat16, enabled=mixed):
            loss = loss_of(now, model, layers, {"input_ids": ids, "attention_mask": mask.cuda()})
        loss.backward()
        if number % 2:
            optimizer.step()
            optimizer.zero_grad()
    gc.disable()  # What frees the model must not wait for the collector.
    del model, layers, optimizer, loss
    seen["left"] = torch.cuda.memory_allocated()
    with open(f"{folder}/seen.json", "w") as file:
        json.dump(seen, file)


def vision_tower(folder, trained):
    """Each layer reads the lengths of its windows, and three of them attend to whole images."""
    seen = follow_the_gpu()
    module = importlib.import_module("transformers.models.qwen2_5_vl.modeling_qwen2_5_vl")
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_heads": 2, "out_hidden_size": 64}
    config = module.Qwen2_5_VLVisionConfig(depth=LAYERS, fullatt_block_indexes=[3, 7, 11], **sizes)
    model = module.Qwen2_5_VisionTransformerPretrainedModel._from_config(config).cuda().bfloat16()
    model.requires_grad_(trained).merger.requires_grad_()
    optimizer = torch.optim.AdamW(model.merger.parameters())
    for grids in ([[1, 8, 12]], [[1, 20, 16], [1, 4, 4]], [[1, 10, 18]]):
        patches = torch.zeros(sum(height * width for _, height, width in grids), 1176).cuda()
        model(patches, torch.tensor(grids).cuda()).pooler_output.sum().backward()
        optimizer.step()
        model.zero_grad()
    seen["left"] = torch.cuda.memory_allocated()
    with open(f"{folder}/seen.json", "w") as file:
        json.dump(seen, file)


def alter(change, layers, kept):
    middle = layers[LAYERS // 2]
    if change == "a hook keeps outputs":
        middle.mlp.register_forward_hook(lambda *call: kept.append(call[-1].detach()))
    elif change == "one layer is frozen":
        middle.requires_grad_(False)
    elif change == "one layer has dropout":
        middle.self_attn.attention_dropout = 0.1
    elif change == "one layer has the job's code":
        middle.mlp.forward = lambda hidden: hidden.repeat(1, 1, 8)[..., :256]
    elif change == "gradients have hooks":
        middle.mlp.up_proj.weight.register_hook(lambda gradient: kept.append(gradient * 2))
    elif change == "one gradient is there already":
        middle.mlp.up_proj.weight.grad = torch.zeros_like(middle.mlp.up_proj.weight)


def loss_of(change, model, layers, batch):
    if change == "a reference comes first":
        with torch.no_grad():
            model(**batch)
    loss = model(**batch, labels=batch["input_ids"], use_cache=change == "it has a cache").loss
    if change == "two passes":
        return loss + model(**batch).logits.mean()
    if change == "one weight is in the loss":
        return loss + layers[LAYERS // 2].mlp.up_proj.weight.square().sum()
    if change == "every weight is in the loss":
        return loss + sum(weight.square().sum() for weight in layers.parameters())
    if change == "a graph is used twice":
        loss.backward(retain_graph=True)
    return loss
