MESSAGES = {
    "notes.model_guessed": (
        "The shapes assume {model}, which the log only mentions. `--model` names another.",
        "上述形状按 {model} 推算，日志中只是提到了它。可用 `--model` 指定模型。",
    ),
    "notes.cut_short": (
        "The message stops before its figures. torch 2.3.0 cuts it there, and later versions print it whole.",
        "报错信息在给出具体数字之前就中断了。torch 2.3.0 会在此处截断，更新的版本会完整输出。",
    ),
    "notes.standard_segment": (
        "{size:size} is the allocator's standard segment, and not a tensor's size: the card was simply full.",
        "{size:size} 是分配器的标准段大小，而不是某个张量的大小：显存就是已经满了。",
    ),
    "notes.capped": (
        "The job limits itself to {allowed:size} of the card's {capacity:size}, with `set_per_process_memory_fraction`.",
        "任务通过 `set_per_process_memory_fraction` 把自己限制在 {allowed:size}，而这张卡有 {capacity:size}。",
    ),
    "notes.spilled": (
        "More is allocated than the card has: on Windows the driver spills into RAM, which is very slow.",
        "已分配的量超过了显卡容量：Windows 驱动会借用主机内存，速度会非常慢。",
    ),
    "notes.no_precision": (
        "Neither bf16 nor fp16 is set, so unless the code chooses a dtype, weights and activations are fp32: twice the size.",
        "没有设置 bf16 或 fp16。除非代码里指定了精度，否则权重和激活值都是 fp32，占用翻倍。",
    ),
    "notes.no_precision_deepspeed": (
        'Neither bf16 nor fp16 is set. DeepSpeed\'s "auto" then means off, and ZeRO-3 builds fp32 weights whatever dtype `from_pretrained` was given: twice the size.',
        '没有设置 bf16 或 fp16。此时 DeepSpeed 配置里的 "auto" 表示关闭，而且不管 `from_pretrained` 指定了什么精度，ZeRO-3 都会创建 fp32 权重，占用翻倍。',
    ),
    "notes.no_checkpointing": (
        "Gradient checkpointing is not set, so unless the code turns it on, every layer's activations are kept until backward.",
        "没有设置梯度检查点。除非代码里开启了它，否则每一层的激活值都要保留到反向传播。",
    ),
    "notes.device_map": (
        '{count} cards are visible ({source}) and no launcher is used, so ms-swift implicitly sets `device_map="auto"`: one process, with the layers spread over the cards. Their memory does not add up: each large tensor must fit on one card.',
        '有 {count} 张卡可见（{source}）但没有使用启动器，所以 ms-swift 会隐式使用 `device_map="auto"`：单进程，各层分散在多张卡上。各卡的显存不能相加，每个大张量都必须放进一张卡。',
    ),
    "notes.data_parallel": (
        "The job runs under nn.DataParallel. Trainer wraps the model in it when plain `python` sees several cards.",
        "任务运行在 nn.DataParallel 之下。直接用 `python` 启动且有多张卡可见时，Trainer 会自动这样包装模型。",
    ),
    "notes.over_length": (
        "That is longer than the configured {allowed:,} tokens. Images and templates are often expanded after a row's length is checked.",
        "这比配置的 {allowed:,} 个 token 还长。图像和模板往往是在检查长度之后才展开的。",
    ),
    "notes.longer_to_come": (
        "This batch has about {length:,} tokens a row, and rows may reach {allowed:,}: a fix must leave room for those.",
        "这个批次每条约 {length:,} 个 token，而最长可达 {allowed:,}：修改时要为更长的批次留出余量。",
    ),
    "notes.high_water": (
        "Memory that rises in `nvidia-smi` is no sign of a leak. Each batch is padded to its longest row, and PyTorch keeps what it has reserved, so `nvidia-smi` shows the high-water mark, which only ever rises. A leak shows in `torch.cuda.memory_allocated()` between steps.",
        "`nvidia-smi` 里显存不断上涨并不代表泄漏。每个批次都会填充到其中最长的样本，而 PyTorch 不会归还已预留的显存，所以 `nvidia-smi` 显示的是历史最高值，只升不降。是否泄漏要看每步之间的 `torch.cuda.memory_allocated()`。",
    ),
    "notes.holes": (
        "When the snapshot was taken, {size:size} of cache lay unused in {count:,} piece(s), the largest of {largest:size}.",
        "生成快照时，有 {size:size} 的缓存空闲，分成 {count:,} 块，最大的一块为 {largest:size}。",
    ),
    "notes.no_history": (
        "The snapshot has no history, so it shows neither growth nor a failure. Call `torch.cuda.memory._record_memory_history()` before training.",
        "快照中没有历史记录，看不到增长或失败的过程。请在训练前调用 `torch.cuda.memory._record_memory_history()`。",
    ),
    "notes.no_growth": (
        "No leak: nothing piles up over the {count:,} forward passes that were recorded.",
        "没有泄漏：在记录的 {count:,} 次前向传播中，没有张量持续堆积。",
    ),
    "notes.series": (
        "Between steps, what is alive rises from {first:size} to {last:size} over {count:,} forward passes.",
        "在 {count:,} 次前向传播中，两步之间存活的张量从 {first:size} 增加到 {last:size}。",
    ),
}
