MESSAGES = {
    "fixes.heading": (
        "Each was forecast to fit. Speeds are rough estimates.",
        "每个办法都经过预测验证；速度为粗略估计。",
    ),
    "fixes.none": (
        "None was found to fit, in {count} further forecast(s).",
        "又做了 {count} 次预测，没有找到放得下的办法。",
    ),
    "fixes.together": ("{parts}", "{parts}"),
    "fixes.summary": (
        "- needs {needs:size}; {speed}; {same}.",
        "：需要 {needs:size}，{speed}，{same}。",
    ),
    "fixes.same_speed": ("about the same speed", "速度基本不变"),
    "fixes.slower": ("about {times:.1f}x the time", "耗时约为 {times:.1f} 倍"),
    "fixes.faster": ("faster", "速度更快"),
    "fixes.same": ("same training", "训练效果不变"),
    "fixes.not_same": ("NOT the same training", "会改变训练"),
    # What changes
    "fixes.batch": ("batch {size}", "批大小 {size}"),
    "fixes.micro_batch": (
        "batch {size} with accumulation {accumulation}",
        "批大小 {size} 加梯度累积 {accumulation}",
    ),
    "fixes.checkpointing": ("gradient checkpointing", "梯度检查点"),
    "fixes.attention": ("fused attention", "融合注意力"),
    "fixes.fused_loss": ("fused loss", "融合损失函数"),
    "fixes.autocast": ("{precision} mixed precision", "{precision} 混合精度"),
    "fixes.dtype": ("{dtype} weights", "{dtype} 权重"),
    "fixes.adam_8bit": ("8-bit AdamW", "8 位 AdamW"),
    "fixes.adafactor": ("Adafactor", "Adafactor"),
    "fixes.lora": ("LoRA", "LoRA"),
    "fixes.qlora": ("4-bit LoRA", "4 位量化加 LoRA"),
    "fixes.quantize": ("4-bit weights", "4 位量化权重"),
    "fixes.length": ("at most {length:,} tokens a row", "每条最多 {length:,} 个 token"),
    "fixes.eval_offload": ("predictions moved to the CPU as they come", "评估结果随时移到 CPU"),
    "fixes.eval_loss": ("evaluating the loss only", "评估时只计算损失"),
    "fixes.allocator": ("expandable segments", "可扩展显存段"),
    "fixes.release": ("{holder} keeps CPU copies", "让 {holder} 只保存 CPU 上的副本"),
    "fixes.guard": ("run it under oomcast's guard", "在 oomcast 的保护下运行"),
    "fixes.ddp": ("DDP in place of DataParallel", "用 DDP 代替 DataParallel"),
    "fixes.zero": ("ZeRO-{stage}", "ZeRO-{stage}"),
    "fixes.offload_optimizer": (
        "ZeRO-{stage} with the optimizer offloaded",
        "ZeRO-{stage} 并卸载优化器",
    ),
    "fixes.offload_all": (
        "ZeRO-{stage} with optimizer and weights offloaded",
        "ZeRO-{stage} 并卸载优化器和权重",
    ),
    "fixes.cards": ("{count} cards", "{count} 张卡"),
    # What it costs
    "fixes.fewer_rows": ("Each update sees fewer rows.", "每次更新用到的样本变少了。"),
    "fixes.mean_loss": (
        "The loss is taken for each micro-batch: a mean reweights tokens, and a contrastive loss has fewer negatives.",
        "损失是按每个小批次单独计算的：取平均会改变各 token 的权重，对比学习的负样本也会变少。",
    ),
    "fixes.needs": ("Needs {package}.", "需要安装 {package}。"),
    "fixes.rounding": ("Rounding differs slightly.", "数值舍入略有不同。"),
    "fixes.half_updates": (
        "Small updates are rounded away in half precision.",
        "半精度下很小的更新量会被舍入掉。",
    ),
    "fixes.state_8bit": (
        "Optimizer state is rounded; needs bitsandbytes.",
        "优化器状态会被量化；需要安装 bitsandbytes。",
    ),
    "fixes.other_optimizer": (
        "Another optimizer needs its own learning rate.",
        "换用优化器后需要重新调整学习率。",
    ),
    "fixes.frozen": ("Only adapters are trained.", "只训练适配器。"),
    "fixes.quantized": (
        "The frozen weights are rounded to 4 bits; needs bitsandbytes.",
        "冻结的权重会被量化到 4 位；需要安装 bitsandbytes。",
    ),
    "fixes.cuts": ("Cuts rows in {share:.1%} of steps.", "{share:.1%} 的训练步中会有样本被截断。"),
    "fixes.eval_ram": (
        "They then pile up in RAM; preprocess_logits_for_metrics would shrink them.",
        "它们会改为堆积在内存中；可用 preprocess_logits_for_metrics 缩小。",
    ),
    "fixes.no_metrics": ("compute_metrics is no longer called.", "compute_metrics 将不再被调用。"),
    "fixes.kept_in_ram": (
        "They then take {size:size} of RAM, so keep less if you can.",
        "它们会改为占用 {size:size} 内存，能少存就少存。",
    ),
    "fixes.larger_batch": (
        "The total batch is {factor} times as large.",
        "总批大小变为原来的 {factor} 倍。",
    ),
    "fixes.one_card": (
        "one card, with accumulation",
        "只用一张卡，加梯度累积",
    ),
    "fixes.own_rows": (
        "A loss that is computed outside the model will see only its own card's rows.",
        "如果损失是在模型之外计算的，它将只能看到本卡上的样本。",
    ),
}
