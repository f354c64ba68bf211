MESSAGES = {
    "remedies.half_weights": (
        "Load the weights in 16 bits: give `from_pretrained` a dtype of bfloat16.",
        "以 16 位精度加载权重：给 `from_pretrained` 指定 bfloat16。",
    ),
    "remedies.quantize": (
        "Quantize the frozen weights to 4 bits, and train adapters (QLoRA).",
        "把冻结的权重量化到 4 位，只训练适配器（QLoRA）。",
    ),
    "remedies.shard_weights": (
        "Shard the weights over several cards, with ZeRO-3 or FSDP.",
        "用 ZeRO-3 或 FSDP 把权重切分到多张卡上。",
    ),
    "remedies.shard_state": (
        "Shard the optimizer's state with ZeRO or FSDP, or offload it to RAM.",
        "用 ZeRO 或 FSDP 切分优化器状态，或把它卸载到主机内存。",
    ),
    "remedies.small_optimizer": ("Use an 8-bit optimizer.", "使用 8 位优化器。"),
    "remedies.lora": (
        "Train adapters (LoRA) in place of all the weights.",
        "只训练适配器（LoRA），不训练全部权重。",
    ),
    "remedies.checkpointing": ("Turn on gradient checkpointing.", "开启梯度检查点。"),
    "remedies.precision": ("Train in bf16.", "使用 bf16 训练。"),
    "remedies.fused_attention": (
        "Use a fused attention kernel, which never builds the scores.",
        "使用融合注意力内核，它不会生成完整的分数矩阵。",
    ),
    "remedies.fused_loss": (
        "Use a fused or chunked loss, which never builds all the logits.",
        "使用融合或分块的损失函数，它不会一次生成全部 logits。",
    ),
    "remedies.run": (
        "Run it under the guard, which splits or recomputes only the steps that do not fit.",
        "在 oomcast 的保护下运行，它只对放不下的步骤做拆分或重算。",
    ),
    "remedies.smaller_batch": (
        "Use a smaller batch with more accumulation. (A contrastive loss would lose negatives.)",
        "减小批大小并增加梯度累积。（对比学习的负样本会因此变少。）",
    ),
    "remedies.scan": ("Find the long rows.", "找出过长的样本。"),
    "remedies.shorter": (
        "Cut rows shorter; with images or video, cap the pixels, slices or frames.",
        "缩短样本；有图像或视频时，限制像素、切片数或帧数。",
    ),
    "remedies.detach": (
        "Find what keeps each step's tensors, such as a list or a running total, and keep `.item()` or `.detach().cpu()` there instead.",
        "找到保存每一步张量的地方（比如列表或累加值），改为保存 `.item()` 或 `.detach().cpu()`。",
    ),
    "remedies.expandable": (
        "Let the allocator grow its segments (torch 2.1 or later).",
        "让分配器使用可扩展的显存段（需要 torch 2.1 以上）。",
    ),
    "remedies.eval_accumulation": (
        "Move predictions to the CPU as they come.",
        "随时把评估结果移到 CPU。",
    ),
    "remedies.eval_loss_only": (
        "Evaluate the loss only, or shrink the logits with `preprocess_logits_for_metrics`.",
        "评估时只计算损失，或用 `preprocess_logits_for_metrics` 缩小 logits。",
    ),
    "remedies.eval_batch": (
        "Use a smaller evaluation batch, under `torch.no_grad()`.",
        "减小评估的批大小，并使用 `torch.no_grad()`。",
    ),
    "remedies.load_on_cpu": (
        "When resuming, load the checkpoint into RAM, and delete it once it is applied.",
        "恢复训练时把检查点加载到主机内存，用完后立即删除。",
    ),
    "remedies.sharded_save": (
        "When saving, write a sharded state dict, or gather it on the CPU (FSDP: `offload_to_cpu=True, rank0_only=True`).",
        "保存时写入分片的 state dict，或在 CPU 上汇总（FSDP：`offload_to_cpu=True, rank0_only=True`）。",
    ),
    "remedies.torchrun": (
        "Start one process for each card, so that DDP replaces DataParallel.",
        "每张卡启动一个进程，用 DDP 代替 DataParallel。",
    ),
    "remedies.one_gpu": ("Use one card.", "只用一张卡。"),
    "remedies.set_device": (
        'Give each rank its own card before anything is loaded, and do not use `device_map="auto"` under a launcher.',
        '在加载任何内容之前为每个进程指定各自的显卡；使用启动器时不要用 `device_map="auto"`。',
    ),
    "remedies.balance": (
        "With a device map, set `max_memory` lower on the card that fails.",
        "使用 device map 时，调低出错那张卡的 `max_memory`。",
    ),
    "remedies.look": (
        "End what else holds the card, such as an earlier run or a notebook, or choose a free card with CUDA_VISIBLE_DEVICES.",
        "结束占用显卡的其他进程（比如之前的训练或 notebook），或用 CUDA_VISIBLE_DEVICES 选择空闲的卡。",
    ),
    "remedies.confirm_kill": ("Confirm it in the kernel's log.", "在内核日志中确认。"),
    "remedies.less_ram": (
        "Use less RAM: fewer data loader workers, less offloading, or one rank loading the model at a time. Or raise the container's or the scheduler's limit.",
        "减少内存用量：减少数据加载进程、减少卸载，或让各进程依次加载模型。也可以提高容器或调度器的内存上限。",
    ),
    "remedies.more_shm": (
        "Give the container more shared memory, or use no data loader workers.",
        "给容器更多共享内存，或者不使用数据加载子进程。",
    ),
    "remedies.blocking": (
        "Run again with kernels in step with Python, so that the traceback shows the true line.",
        "让内核同步执行后再运行一次，调用栈才会指向真正出错的那一行。",
    ),
    "remedies.find_rank": (
        "Find the rank that stopped first: read each rank's own output, with NCCL's log turned on.",
        "找出最先停下的进程：打开 NCCL 日志，逐个查看各进程的输出。",
    ),
    # What will not help, beyond messages/futile.py
    "remedies.futile_gpu": (
        "A smaller batch, `empty_cache()` or allocator settings: the card's memory is not what ran out.",
        "减小批大小、`empty_cache()` 或分配器设置：耗尽的并不是显存。",
    ),
    "remedies.futile_split": (
        "`max_split_size_mb` ({source}): it is already set, and makes no tensor smaller.",
        "`max_split_size_mb`（{source}）：已经设置过了，而且它不会让任何张量变小。",
    ),
    "remedies.futile_postpone": (
        "Allocator settings alone, such as `max_split_size_mb`: they may get past this request, but the step or a longer batch needs more.",
        "只改 `max_split_size_mb` 等分配器设置：也许能通过这次申请，但这一步的其余部分或更长的批次需要的更多。",
    ),
    "remedies.futile_more_gpus": (
        "More cards, even with ZeRO or FSDP: each still holds the whole of its own batch.",
        "增加显卡（即使用 ZeRO 或 FSDP）：每张卡仍要完整地处理自己的批次。",
    ),
    "remedies.futile_quantize": (
        "4-bit weights: they free a fixed amount, and this tensor stays as large.",
        "4 位量化：只能省下固定的一部分显存，这个张量并不会变小。",
    ),
}
