"""What the guard and watching say from inside a job."""

MESSAGES = {
    # The means, each at its first use.
    "guard.expandable": (
        "Turned on expandable segments, so that reserved memory does not break into pieces.",
        "已启用 expandable segments，避免已保留的显存碎片化。",
    ),
    "guard.chunked": (
        "Step {step}: the output layer and loss now run in chunks, and never hold all logits.",
        "第 {step} 步：输出层和损失改为分块计算，不再同时保存全部 logits。",
    ),
    "guard.split": (
        "Step {step}: a batch of {rows} x {length:,} ran in {parts} part(s), weighted to give the same gradient.",
        "第 {step} 步：{rows} x {length:,} 的批次分成 {parts} 份运行，加权后梯度不变。",
    ),
    "guard.cached": (
        "Step {step}: the model ran a batch of {rows} x {length:,} in {parts} part(s) with cached gradients, and the loss saw all of it.",
        "第 {step} 步：模型借助梯度缓存把 {rows} x {length:,} 的批次分成 {parts} 份运行，损失仍按整个批次计算。",
    ),
    "guard.fused": (
        "Step {step}: attention now runs in a fused kernel, which gives the same result and never holds all scores.",
        "第 {step} 步：注意力改用融合内核，结果相同，且不再保存全部注意力分数。",
    ),
    "guard.recompute": (
        "Step {step}: {count} of {of} layers were recomputed in backward.",
        "第 {step} 步：{of} 层中有 {count} 层在反向传播时重算。",
    ),
    "guard.offload": (
        "Step {step}: saved activations were kept in RAM. This is slow.",
        "第 {step} 步：保存的激活值暂存在内存中，速度较慢。",
    ),
    "guard.evaluation": (
        "An evaluation batch of {rows} rows ran in {parts} part(s).",
        "一个 {rows} 行的评估批次分成 {parts} 份运行。",
    ),
    "guard.host": (
        "Evaluation's predictions are collected in RAM and not on the GPU. `preprocess_logits_for_metrics` can make them smaller.",
        "评估的预测结果改为存放在内存而非显存中。可用 `preprocess_logits_for_metrics` 缩小它们。",
    ),
    "guard.name_expandable": ("expandable segments", "expandable segments"),
    "guard.name_chunked": ("chunked loss", "分块损失"),
    "guard.name_split": ("split batches", "拆分批次"),
    "guard.name_cached": ("cached gradients", "梯度缓存"),
    "guard.name_fused": ("fused attention", "融合注意力"),
    "guard.name_recompute": ("recomputation", "重算"),
    "guard.name_offload": ("offloaded activations", "激活值卸载"),
    "guard.name_evaluation": ("split evaluation", "拆分评估"),
    "guard.name_host": ("predictions in RAM", "预测结果存入内存"),
    "guard.redo": (
        "Step {step} ran out of memory. Redoing it with the same batches and stronger means.",
        "第 {step} 步显存不足，正在用相同的批次和更强的手段重做。",
    ),
    "guard.not_split": (
        "This job's batches are not split, since parts were not shown to give the gradient of the whole.",
        "不拆分此任务的批次：未能证明各部分的梯度之和等于整体的梯度。",
    ),
    "guard.refused": (
        "This job cannot use {means} ({error}). Going on without.",
        "此任务无法使用{means}（{error}），改用其他手段。",
    ),
    "guard.check_failed": (
        "An error came up while testing whether this job's batches can be split ({error}), so they may be left whole or keep their padding. OOMCAST_DEBUG=error shows the traceback.",
        "检查此任务的批次能否拆分时出错（{error}），因此批次可能不会被拆分，或保留填充。设置 OOMCAST_DEBUG=error 可查看调用栈。",
    ),
    "guard.inexact": ("the result would differ", "结果会不同"),
    "guard.assumed": (
        "the loss couples its rows (a real run checks, and may split batches instead)",
        "损失在各行之间有耦合（实际运行时会检查，可能改为拆分批次）",
    ),
    "guard.assumed_untrimmed": (
        "parts keep their padding (a real run checks, and may trim it)",
        "各部分保留填充（实际运行时会检查，可能将其裁掉）",
    ),
    "guard.unproven": (
        "Memory keeps growing, and not every step could be run under the guard. Raise --time-budget, or mend the leak.",
        "显存持续增长，且未能在保护下运行每一步。请加大 --time-budget，或修复泄漏。",
    ),
    "guard.aside": ("Not guarding this job: {why}", "不保护此任务：{why}"),
    "guard.aside_data_parallel": (
        "it uses nn.DataParallel. Start it with torchrun, or on one GPU.",
        "它使用 nn.DataParallel。请用 torchrun 启动，或只用一张卡。",
    ),
    "guard.aside_spread": (
        "its ranks share each row, by tensor or sequence parallelism.",
        "它通过张量并行或序列并行让多个进程共同处理每一行。",
    ),
    "guard.aside_updates": (
        "its weights are updated during backward, so no pass can be repeated.",
        "它在反向传播中更新权重，因此任何计算都无法重做。",
    ),
    "guard.aside_raw": (
        "its batches hold no tensors, and the trainer makes them inside each step.",
        "它的批次不含张量，训练器在每一步内部才生成张量。",
    ),
    "guard.aside_fault": ("oomcast itself failed ({error}).", "oomcast 自身出错（{error}）。"),
    "guard.setup_fault": (
        "oomcast could not describe this job's set-up ({error}), so its report will say less. The job goes on.",
        "oomcast 未能记录此任务的配置（{error}），报告的内容会少一些。任务继续运行。",
    ),
    "guard.patch_fault": (
        "oomcast could not attach to {library} ({error}), so this job may be neither guarded nor watched. The job goes on.",
        "oomcast 未能接入 {library}（{error}），此任务可能不受保护，也不被监视。任务继续运行。",
    ),
    "guard.allocator_fault": (
        "oomcast could not configure PyTorch's allocator ({error}), so expandable segments and any memory limit are off. The job goes on.",
        "oomcast 未能配置 PyTorch 的显存分配器（{error}），可扩展内存段和显存上限均未生效。任务继续运行。",
    ),
    "guard.evaluation_fault": (
        "Evaluation is not guarded, because oomcast itself failed ({error}). The job goes on.",
        "oomcast 自身出错（{error}），评估不受保护。任务继续运行。",
    ),
    "guard.watch_fault": (
        "Watching has stopped after a fault of its own ({error}). The job goes on.",
        "监视因自身出错而停止（{error}），任务继续运行。",
    ),
    # When nothing is enough.
    "guard.rows": ("dataset row(s) {rows}{size}", "数据集第 {rows} 行{size}"),
    "guard.places": (
        "row(s) {rows} of the step's batch {batch}{size}",
        "该步第 {batch} 个批次的第 {rows} 行{size}",
    ),
    "guard.tokens": (" (up to {length:,} tokens)", "（最长 {length:,} 个 token）"),
    "guard.skipped": (
        "Step {step}: SKIPPED {rows}, for lack of memory.",
        "第 {step} 步：已跳过{rows}，任何手段都放不下。",
    ),
    "guard.stopped": (
        "Step {step} is out of memory on {rows}. {why}",
        "第 {step} 步处理{rows}时显存不足。{why}",
    ),
    "guard.stopped_by": ("Step {step} failed: {error}. {why}", "第 {step} 步失败：{error}。{why}"),
    "guard.stopped_elsewhere": (
        "Stopping at step {step}, because another rank is out of memory.",
        "另一个进程显存不足，在第 {step} 步停止。",
    ),
    "guard.ended_elsewhere": (
        "Ending this rank, because it or another rank is out of memory and cannot go on.",
        "本进程或另一个进程显存不足且无法继续，现结束本进程。",
    ),
    "guard.why_nothing": (
        "No means is enough. Shorten or remove the row, or let --skip-rows leave it out.",
        "所有手段都不够。请缩短或删除该行，或用 --skip-rows 跳过它。",
    ),
    "guard.why_full": (
        "No row is to blame: weights, gradients and whatever else outlives a step take {resident:size} of {limit:size}.",
        "问题不在数据：权重、梯度及其他跨步保留的内容已占 {limit:size} 中的 {resident:size}。",
    ),
    "guard.why_sharded": (
        "Under FSDP, DeepSpeed or a static graph a step cannot be redone.",
        "在 FSDP、DeepSpeed 或静态图下无法重做一步。",
    ),
    "guard.why_updated": (
        "The optimizer had begun its update, so the step cannot be redone.",
        "优化器已开始更新，无法重做这一步。",
    ),
    "guard.why_changed": (
        "The job changed a large input in place, so the step cannot be redone.",
        "任务原地修改了一个很大的输入，无法重做这一步。",
    ),
    "guard.why_collective": (
        "The job's own collectives were under way, so the ranks cannot redo the step together.",
        "任务自己的集合通信正在进行，各进程无法一起重做这一步。",
    ),
    "guard.saved": ("Saved the last finished step in {path}.", "已把最后完成的一步保存到 {path}。"),
    "guard.not_replaced": (
        "Saved no checkpoint, since {path} exists already.",
        "{path} 已存在，未另存检查点。",
    ),
    "guard.not_saved": ("Could not save a checkpoint: {error}", "无法保存检查点：{error}"),
    # Growth.
    "guard.leak": (
        "A leak: each step leaves {growth:size} behind.{where} {fate}",
        "存在泄漏：每一步遗留 {growth:size}。{where}{fate}",
    ),
    "guard.leak_site": (
        " A tensor of shape {shape} from {site} is kept.",
        "来自 {site}、形状为 {shape} 的张量一直被保留。",
    ),
    "guard.leak_holder": ("{where} It is held by {holder}.", "{where}持有者是 {holder}。"),
    "guard.leak_untraced": (
        "{where} An error in oomcast ({error}) kept it from tracing every tensor, so the leaking line may be missing or wrong.",
        "{where}oomcast 自身出错（{error}），未能追踪全部张量，因此泄漏所在的代码行可能缺失或有误。",
    ),
    "guard.leak_fatal": (
        "At this rate, batches stop fitting as they are near step {step:,}.",
        "照此速度，大约到第 {step:,} 步批次就无法按原样放下。",
    ),
    "guard.leak_survivable": (
        "It would be fatal near step {step:,}, which is after this run's last.",
        "大约到第 {step:,} 步才会致命，那时本次训练已结束。",
    ),
    "guard.growth_long_batch": (
        "Memory has grown from {before:size} to {reserved:size}, and it is not a leak: step {step:,} had a larger batch ({shape}, against {earlier}).",
        "显存从 {before:size} 增长到 {reserved:size}，但不是泄漏：第 {step:,} 步的批次更大（{shape}，此前为 {earlier}）。",
    ),
    "guard.growth_cache": (
        "Memory has grown from {before:size} to {reserved:size}, and it is not a leak: it is the allocator's cache. Step {step:,} used {peak:size}.",
        "显存从 {before:size} 增长到 {reserved:size}，但不是泄漏，只是分配器的缓存。第 {step:,} 步实际使用 {peak:size}。",
    ),
    # Mistakes in calling the guard.
    "guard.stale_logits": (
        "These logits were left unmade to save memory, and their weights have since changed.",
        "这些 logits 为节省显存而未计算，其权重此后已经改变。",
    ),
    "guard.not_a_model": (
        "Guard needs a torch.nn.Module, and was given a {kind}.",
        "Guard 需要 torch.nn.Module，但传入的是 {kind}。",
    ),
    "guard.wrapper": (
        "Guard cannot run a plain loop's {kind}. DDP and FSDP work, and DeepSpeed does in a Trainer.",
        "Guard 不支持普通循环中的 {kind}。它支持 DDP 和 FSDP，以及 Trainer 中的 DeepSpeed。",
    ),
    "guard.no_batch": (
        "Guard.backward needs one or more batches, each with a tensor in it.",
        "Guard.backward 需要至少一个批次，且每个批次都含有张量。",
    ),
    "guard.not_a_loss": (
        "The loss function must return a tensor of one element, and returned another {kind}.",
        "损失函数必须返回只有一个元素的张量，但返回了别的 {kind}。",
    ),
}
