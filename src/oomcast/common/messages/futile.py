MESSAGES = {
    "futile.leak": (
        "empty_cache() and allocator settings: the tensors are still referenced. A smaller batch only fails later.",
        "empty_cache() 和分配器设置：这些张量仍被引用。减小批大小也只是推迟失败。",
    ),
    "futile.allocator": (
        "empty_cache() and allocator settings: the tensors alone are {over:size} too large.",
        "empty_cache() 和分配器设置：仅张量本身就超出了 {over:size}。",
    ),
    "futile.empty_cache": (
        "empty_cache() on failure: PyTorch already does that before it gives up.",
        "失败后调用 empty_cache()：PyTorch 在报错之前已经这样做过了。",
    ),
    "futile.batch": (
        "A smaller batch or shorter rows alone: what does not fit is there at any batch size.",
        "只减小批大小或长度：放不下的部分与批大小无关。",
    ),
    "futile.eval_batch": (
        "A smaller evaluation batch alone: the logits of all batches are still collected on the card.",
        "只减小评估的批大小：所有批次的 logits 仍会堆积在显卡上。",
    ),
    "futile.accumulation": (
        "More accumulation: the batch is already 1.",
        "增加梯度累积：批大小已经是 1 了。",
    ),
    "futile.cards_passing": (
        "More cards, even with ZeRO or FSDP: each would still hold its own batch's {size:size}.",
        "增加显卡（即使用 ZeRO 或 FSDP）：每张卡仍要为自己的批次保存 {size:size}。",
    ),
    "futile.cards_copies": (
        "More cards without sharding: each holds a whole copy of the model and its own batch.",
        "不做切分而只增加显卡：每张卡都要保存完整的模型和自己的批次。",
    ),
    "futile.cards_stage": (
        "More cards under ZeRO-{stage}: only stage 3 shards the weights.",
        "在 ZeRO-{stage} 下增加显卡：只有第 3 阶段才会切分权重。",
    ),
}
