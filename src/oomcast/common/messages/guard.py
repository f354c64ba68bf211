"""Messages that the guard and the monitor write from inside a job.

They say which memory-saving technique was used, why a job had to stop, and why memory grows.
The errors of `oomcast.Guard` are here too.
"""

MESSAGES = {
    # Each memory-saving technique, when it is first used.
    "guard.expandable": (
        "Turned on the allocator's expandable segments, so that reserved memory does not fragment. PYTORCH_CUDA_ALLOC_CONF=expandable_segments:False keeps them off.",
        "已启用分配器的可扩展显存段（expandable segments），避免预留的显存碎片化。设置 PYTORCH_CUDA_ALLOC_CONF=expandable_segments:False 可将其关闭。",
    ),
    "guard.not_expandable": (
        "The allocator's expandable segments are off, because they can fail with {obstacle}.",
        "分配器的可扩展显存段（expandable segments）已关闭，因为它与 {obstacle} 一起使用时可能出错。",
    ),
    "guard.chunked": (
        "Step {step}: the output layer and the loss now run in chunks, so the full logits are never in memory.",
        "第 {step} 步：输出层和损失改为分块计算，不再同时保存全部 logits。",
    ),
    "guard.split": (
        "Step {step}: a micro-batch of {rows} x {length:,} ran in {parts} part(s), weighted to give the same gradient.",
        "第 {step} 步：{rows} x {length:,} 的微批次分成 {parts} 份运行，加权后梯度不变。",
    ),
    "guard.cached": (
        "Step {step}: the model ran a micro-batch of {rows} x {length:,} in {parts} part(s) with gradient caching, and the loss still saw the whole micro-batch.",
        "第 {step} 步：模型借助梯度缓存把 {rows} x {length:,} 的微批次分成 {parts} 份运行，损失仍按整个微批次计算。",
    ),
    "guard.fused": (
        "Step {step}: attention now runs in a fused kernel, which gives the same result without storing the full score matrix.",
        "第 {step} 步：注意力改用融合内核，结果相同，且不再保存完整的分数矩阵。",
    ),
    "guard.recompute": (
        "Step {step}: {count} of {of} layers used activation checkpointing, and were recomputed in backward.",
        "第 {step} 步：{of} 层中有 {count} 层启用了激活重计算，在反向传播时重新计算。",
    ),
    "guard.offload": (
        "Step {step}: saved activations were offloaded to RAM. This is slow.",
        "第 {step} 步：保存的激活值已卸载到内存，速度较慢。",
    ),
    "guard.evaluation": (
        "An evaluation batch of {rows} rows ran in {parts} part(s).",
        "一个含 {rows} 条样本的评估批次分成 {parts} 份运行。",
    ),
    "guard.host": (
        "Evaluation predictions are now collected in RAM instead of on the GPU. `preprocess_logits_for_metrics` can make them smaller.",
        "评估的预测结果改为存放在内存而非显存中。可用 `preprocess_logits_for_metrics` 缩小它们。",
    ),
    "guard.name_expandable": ("expandable segments", "可扩展显存段"),
    "guard.name_chunked": ("chunked loss", "分块损失"),
    "guard.name_split": ("micro-batch splitting", "拆分微批次"),
    "guard.name_cached": ("gradient caching", "梯度缓存"),
    "guard.name_fused": ("fused attention", "融合注意力"),
    "guard.name_recompute": ("activation checkpointing", "激活重计算"),
    "guard.name_offload": ("activation offloading", "激活值卸载"),
    "guard.name_evaluation": ("evaluation batch splitting", "拆分评估批次"),
    "guard.name_host": ("predictions in RAM", "预测结果存入内存"),
    "guard.redo": (
        "Step {step} ran out of memory. Retrying it with the same batches and stronger memory-saving techniques.",
        "第 {step} 步显存不足，正在用相同的批次和更强的显存优化手段重试。",
    ),
    "guard.retry": (
        "Step {step}: the model ran out of memory. Retrying that call with fewer rows at a time or stronger techniques. The loss is not called again.",
        "第 {step} 步：模型显存不足，正在减少每次运行的样本数或改用更强的手段重试这次调用。损失函数不会被重复调用。",
    ),
    "guard.called_again": (
        "Step {step}: your own loss or model code has to run a second time for this step. The variables, attributes and small tensors that it uses were put back first. Any other effect that it has, such as logging, happens twice.",
        "第 {step} 步：你自己的损失或模型代码必须在这一步再运行一次。它用到的变量、属性和小张量已先恢复原状；其他副作用（例如写日志）会发生两次。",
    ),
    "guard.not_split": (
        "This job's loss will always see whole micro-batches, because oomcast splits only a library's loss that it knows, on a model that it knows. Memory is saved beneath the loss instead.",
        "此任务的损失始终按完整的微批次计算，因为 oomcast 只拆分已知模型上、来自库的已知损失。显存改在损失之下节省。",
    ),
    "guard.refused": (
        "This job cannot use {means} ({error}). Continuing without it.",
        "此任务无法使用{means}（{error}），将在不使用它的情况下继续。",
    ),
    "guard.check_failed": (
        "An error came up while finding out whether this job's batches can be split ({error}), so they are left whole. OOMCAST_DEBUG=error shows the traceback.",
        "检查此任务的批次能否拆分时出错（{error}），因此不会拆分批次。设置 OOMCAST_DEBUG=error 可查看调用栈。",
    ),
    "guard.inexact": ("it would change the result", "它会改变计算结果"),
    # Only captures of earlier releases hold these two.
    "guard.assumed": (
        "The forecast assumes that the loss needs all rows of a micro-batch at once. A real run checks this, and may split micro-batches instead.",
        "预测假定损失需要同时用到微批次中的所有样本。实际运行时会做检查，并可能改为拆分微批次。",
    ),
    # Nothing writes this one, but a capture of an earlier release may hold it.
    "guard.assumed_untrimmed": (
        "The forecast assumes that each part of a split micro-batch keeps its padding. A real run checks this, and may trim the padding.",
        "预测假定微批次拆分后的各部分仍保留填充。实际运行时会做检查，并可能把填充裁掉。",
    ),
    "guard.unproven": (
        "Memory keeps growing, and there was no time to forecast every step under the guard. Raise --time-budget, or fix the leak.",
        "显存持续增长，而时间不够在显存保护下预测每一步。请增大 --time-budget，或修复泄漏。",
    ),
    "guard.aside": ("The guard is off for this job: {why}", "此任务未启用显存保护：{why}"),
    "guard.aside_data_parallel": (
        "it uses nn.DataParallel. Start it with torchrun, or on one GPU.",
        "它使用 nn.DataParallel。请用 torchrun 启动，或只用一张卡。",
    ),
    "guard.aside_spread": (
        "it uses tensor or sequence parallelism, so several ranks work on each row.",
        "它使用张量并行或序列并行，每条样本都由多个 rank 共同处理。",
    ),
    "guard.aside_updates": (
        "it updates its weights during backward, so a failed step cannot be retried.",
        "它在反向传播过程中更新权重，失败的训练步无法重试。",
    ),
    "guard.aside_unsloth": (
        "it uses Unsloth, whose kernels overwrite their inputs and whose checkpointing keeps state, so a retried step could train differently.",
        "它使用 Unsloth：其内核会覆盖输入，梯度检查点也保留状态，重试的训练步可能得到不同的结果。",
    ),
    "guard.aside_lightning_ranks": (
        "under Lightning it works only on one GPU, and without DeepSpeed.",
        "在 Lightning 中，它只支持单卡且不使用 DeepSpeed 的任务。",
    ),
    "guard.aside_closure": (
        "the optimizer {optimizer} may run a batch more than once, with other weights.",
        "优化器 {optimizer} 可能用不同的权重多次运行同一个批次。",
    ),
    "guard.aside_hook": (
        "{hook} runs within each step, and would run twice in a step that is redone.",
        "{hook} 在每一步之内运行，重做某一步时它会被执行两次。",
    ),
    "guard.aside_old_trainer": (
        "its Trainer is from before transformers 4.30.",
        "它的 Trainer 来自 transformers 4.30 之前的版本。",
    ),
    "guard.aside_raw": (
        "its batches hold no tensors, since the trainer only creates them inside each step.",
        "它的批次不含张量，训练器在每一步内部才生成张量。",
    ),
    "guard.aside_rollouts": (
        "this trainer generates its batches, and its update cannot be run again without changing the training. The job is only watched.",
        "此 trainer 自己生成批次，而重跑它的更新会改变训练结果，因此只监控此任务。",
    ),
    "guard.aside_ranks": (
        "not every rank has it. On several nodes, put `oomcast run --` before the launcher on each node.",
        "并非每个 rank 都启用了它。多机训练时，请在每个节点的启动命令前都加上 `oomcast run --`。",
    ),
    "guard.aside_gloo": (
        "its ranks could not reach each other over gloo{error}. Set GLOO_SOCKET_IFNAME to the network interface that the nodes share.",
        "各 rank 无法通过 gloo 互相连接{error}。请把 GLOO_SOCKET_IFNAME 设为各节点互通的网卡。",
    ),
    "guard.aside_fault": ("oomcast itself failed ({error}).", "oomcast 自身出错（{error}）。"),
    "guard.setup_fault": (
        "oomcast could not describe this job's set-up ({error}), so its report will say less. The job goes on.",
        "oomcast 未能记录此任务的配置（{error}），报告的内容会少一些。任务继续运行。",
    ),
    "guard.patch_fault": (
        "oomcast could not attach to {library} ({error}), so this job may be neither guarded nor watched. The job goes on.",
        "oomcast 未能接入 {library}（{error}），此任务可能既没有显存保护，也不被监测。任务继续运行。",
    ),
    "guard.allocator_fault": (
        "oomcast could not configure PyTorch's allocator ({error}), so expandable segments and any memory limit are off. The job goes on.",
        "oomcast 未能配置 PyTorch 的显存分配器（{error}），可扩展显存段和显存上限均未生效。任务继续运行。",
    ),
    "guard.evaluation_fault": (
        "Evaluation is not guarded, because oomcast itself failed ({error}). The job goes on.",
        "oomcast 自身出错（{error}），评估阶段没有显存保护。任务继续运行。",
    ),
    "guard.watch_fault": (
        "oomcast has stopped monitoring memory after an error of its own ({error}). The job goes on.",
        "oomcast 因自身出错（{error}）已停止监测显存，任务继续运行。",
    ),
    # When no technique is enough.
    "guard.rows": ("dataset row(s) {rows}{size}", "数据集第 {rows} 条样本{size}"),
    "guard.places": (
        "row(s) {rows} of the step's micro-batch {batch}{size}",
        "该步第 {batch} 个微批次的第 {rows} 条样本{size}",
    ),
    "guard.tokens": (" (up to {length:,} tokens)", "（最长 {length:,} 个 token）"),
    "guard.skipped": (
        "Step {step}: SKIPPED {rows}, for lack of GPU memory.",
        "第 {step} 步：因显存不足，已跳过{rows}。",
    ),
    "guard.stopped": (
        "Step {step} is out of memory on {rows}. {why}",
        "第 {step} 步处理{rows}时显存不足。{why}",
    ),
    "guard.stopped_by": ("Step {step} failed: {error}. {why}", "第 {step} 步失败：{error}。{why}"),
    "guard.stopped_elsewhere": (
        "Stopping at step {step}, because another rank is out of memory.",
        "另一个 rank 显存不足，在第 {step} 步停止。",
    ),
    "guard.ended_elsewhere": (
        "Ending this rank, because it or another rank is out of memory and cannot continue.",
        "本 rank 或另一个 rank 显存不足且无法继续，现结束本 rank。",
    ),
    "guard.why_nothing": (
        "This row does not fit, even with every memory-saving technique on. Shorten or remove it, or pass --skip-rows to leave it out.",
        "即使启用所有显存优化手段，这条样本也放不下。请缩短或删除它，或加上 --skip-rows 跳过它。",
    ),
    "guard.why_whole": (
        "These rows do not fit together, even with every memory-saving technique on, and running them apart could change the training. Use a smaller batch, or shorten the longest.",
        "即使启用所有显存优化手段，这些样本合在一起也放不下，而把它们分开运行可能改变训练。请减小批次，或缩短其中最长的样本。",
    ),
    "guard.at_limit": (
        "The job runs out of memory, and the guard retries with less until it fits. The peak below includes the attempts that failed.",
        "任务会出现显存不足，守护会改用更省显存的方式重试，直到放得下。下面的峰值包含失败的那些尝试。",
    ),
    "guard.why_full": (
        "The data is not the problem: weights, gradients and other tensors that stay between steps already take {resident:size} of the {limit:size} available.",
        "问题不在数据：权重、梯度及其他跨步保留的张量已占 {resident:size}，而可用显存只有 {limit:size}。",
    ),
    "guard.why_sharded": (
        "A failed step cannot be retried under FSDP, DeepSpeed or DDP's static graph.",
        "在 FSDP、DeepSpeed 或 DDP 静态图下，失败的训练步无法重试。",
    ),
    "guard.why_updated": (
        "The optimizer had already begun its update, so the step cannot be retried.",
        "优化器已开始更新参数，无法重试这一步。",
    ),
    "guard.why_changed": (
        "The job changed a large input tensor in place, so the step cannot be retried.",
        "任务原地修改了一个很大的输入张量，无法重试这一步。",
    ),
    "guard.why_state": (
        "Retrying the step would run your own code twice, and its `{name}` cannot be put back as it was, so the training would change. A smaller batch avoids the retry.",
        "重试这一步会让你自己的代码运行两次，而其中的 `{name}` 无法恢复原状，训练会因此改变。减小批次即可避免重试。",
    ),
    "guard.failed_elsewhere": ("another rank ran out of memory", "另一个 rank 显存不足"),
    "guard.why_collective": (
        "The job was in the middle of its own collective operations, so the ranks cannot retry the step together.",
        "任务自己的集合通信正在进行，各 rank 无法一起重试这一步。",
    ),
    "guard.saved": (
        "Saved a checkpoint of the last finished step in {path}.",
        "已把最后完成的一步的检查点保存到 {path}。",
    ),
    "guard.not_replaced": (
        "No checkpoint was saved, because {path} already exists.",
        "{path} 已存在，因此没有保存检查点。",
    ),
    "guard.not_saved": ("Could not save a checkpoint: {error}", "无法保存检查点：{error}"),
    # Why memory grows.
    "guard.leak": (
        "Memory is leaking: each step leaves {growth:size} behind.{where} {fate}",
        "存在显存泄漏：每一步都会多留下 {growth:size}。{where}{fate}",
    ),
    "guard.leak_site": (
        " A tensor of shape {shape}, created at {site}, is never freed.",
        "在 {site} 创建的形状为 {shape} 的张量一直没有释放。",
    ),
    "guard.leak_holder": ("{where} It is held by {holder}.", "{where}它被 {holder} 引用着。"),
    "guard.leak_untraced": (
        "{where} An error in oomcast ({error}) kept it from tracing every tensor, so the leaking line may be missing or wrong.",
        "{where}oomcast 自身出错（{error}），未能追踪全部张量，因此泄漏所在的代码行可能缺失或有误。",
    ),
    "guard.leak_fatal": (
        "At this rate, batches of the present size will stop fitting at about step {step:,}.",
        "照此速度，大约到第 {step:,} 步，现在这样大小的批次就放不下了。",
    ),
    "guard.leak_survivable": (
        "At this rate, memory would run out at about step {step:,}, which is after this run ends.",
        "照此速度，大约到第 {step:,} 步显存才会耗尽，那时本次训练已经结束。",
    ),
    "guard.growth_long_batch": (
        "Reserved memory has grown from {before:size} to {reserved:size}, but it is not a leak: step {step:,} had a larger batch ({shape}, compared with {earlier} before).",
        "预留显存从 {before:size} 增长到 {reserved:size}，但不是泄漏：第 {step:,} 步的批次更大（{shape}，此前为 {earlier}）。",
    ),
    "guard.growth_cache": (
        "Reserved memory has grown from {before:size} to {reserved:size}, but it is not a leak: PyTorch is caching freed blocks. Step {step:,} used only {peak:size}.",
        "预留显存从 {before:size} 增长到 {reserved:size}，但不是泄漏，只是 PyTorch 缓存了已释放的显存块。第 {step:,} 步实际只用了 {peak:size}。",
    ),
    # Mistakes in calling the guard.
    "guard.stale_logits": (
        "oomcast put off computing these logits to save memory, and cannot compute them now, because the output layer's weights have since changed.",
        "oomcast 为节省显存推迟了这些 logits 的计算，但输出层的权重此后已经改变，现在无法再算出它们。",
    ),
    "guard.not_a_model": (
        "Guard needs a torch.nn.Module, but was given a {kind}.",
        "Guard 需要 torch.nn.Module，但传入的是 {kind}。",
    ),
    "guard.wrapper": (
        "Guard does not support {kind} in a plain training loop. It supports DDP and FSDP there, and DeepSpeed only under a Trainer.",
        "Guard 不支持在自定义训练循环中使用 {kind}。它支持 DDP 和 FSDP；DeepSpeed 只在 Trainer 中支持。",
    ),
    "guard.no_batch": (
        "Guard.backward needs one or more batches, each with a tensor in it.",
        "Guard.backward 需要至少一个批次，且每个批次都含有张量。",
    ),
    "guard.not_a_loss": (
        "The loss function must return a tensor with exactly one element, but the {kind} that it returned is not one.",
        "损失函数必须返回只有一个元素的张量，但它返回的 {kind} 不符合要求。",
    ),
}
