"""Messages about a job that changes as it runs, or that handles OOM errors itself."""

MESSAGES = {
    "changes.from": ("From step {step:,} on", "从第 {step:,} 步起"),
    "changes.between": (
        "From some step between {earliest:,} and {step:,} on",
        "从第 {earliest:,} 至 {step:,} 步之间的某一步起",
    ),
    "changes.more_memory": ("more", "多"),
    "changes.less_memory": ("less", "少"),
    "changes.trainable": (
        "{when}, a different set of weights is trained.",
        "{when}，参与训练的权重变了。",
    ),
    "changes.optimizer": (
        "{when}, the job uses a new optimizer or a new group of parameters.",
        "{when}，任务使用了新的优化器或新的参数组。",
    ),
    "changes.step": (
        "{when}, the forward and backward pass take {size:size} {amount} for the same batch.",
        "{when}，同样的批次在前向和反向传播中{amount}占用 {size:size}。",
    ),
    "changes.update": (
        "{when}, the optimizer's update takes {size:size} {amount}.",
        "{when}，优化器更新{amount}占用 {size:size}。",
    ),
    "changes.inference": (
        "{when}, evaluation or generation takes {size:size} {amount} for the same batch.",
        "{when}，同样的批次在评估或生成中{amount}占用 {size:size}。",
    ),
    "changes.kept": (
        "{when}, the job keeps tensors that it used to free: {size:size} of a micro-batch.",
        "{when}，任务开始保留原本会释放的张量：一个微批次 {size:size}。",
    ),
    "changes.once": (
        "Step {step:,} does more work than the steps around it.",
        "第 {step:,} 步比前后各步多做了一些计算。",
    ),
    "changes.occasional": (
        "{count:,} steps do more work than the steps around them. The first is step {step:,}.",
        "有 {count:,} 步比前后各步多做了一些计算，最早的是第 {step:,} 步。",
    ),
    "changes.more": ("The job changes {count:,} more times.", "任务此后还会变化 {count:,} 次。"),
    "changes.recovers": (
        "TIGHT on {cards}: it runs out of memory, catches the error and {action}",
        "勉强放得下：{cards}，显存会不足，但脚本会捕获该错误并{action}",
    ),
    "changes.caught": (
        "The job runs out of memory at step {step:,}, catches the error and {action}.",
        "任务在第 {step:,} 步显存不足，随后捕获该错误并{action}。",
    ),
    "changes.skips": ("skips step {step:,}", "跳过第 {step:,} 步"),
    "changes.skips_several": (
        "skips {count:,} steps, of which the first is step {step:,}",
        "跳过 {count:,} 步（最早的是第 {step:,} 步）",
    ),
    "changes.lowers": ("lowers the batch to {after:,}", "把批次大小降到 {after:,}"),
    "changes.splits": (
        "runs that batch again in parts of {after:,} rows",
        "把该批次拆成每份 {after:,} 行重新运行",
    ),
    "changes.continues": ("goes on training", "继续训练"),
}
