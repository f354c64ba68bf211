MESSAGES = {
    # Failures with no figures, by their kind in logs/formats.py
    "clues.absurd": (
        "No tensor takes an exabyte. Its size came from a corrupt value, often after a bad copy between cards or an earlier kernel fault.",
        "不可能有 1 EB 的张量。这个大小来自被破坏的数值，常见于卡间拷贝出错或更早的内核错误之后。",
    ),
    "clues.assertion": (
        "An assertion failed in a kernel: usually a token id or a label outside its table.",
        "内核中的断言失败：通常是 token id 或标签超出了范围。",
    ),
    "clues.illegal": (
        "A kernel touched memory that is not its own. That is a bug or a driver fault, and not a full card.",
        "内核访问了不属于它的显存。这是程序或驱动的错误，不是显存已满。",
    ),
    "clues.kernel_limit": (
        "A kernel does not suit this card or this shape. That limit is in the chip, and not in its memory.",
        "某个内核不适用于这张卡或这个形状。这是芯片本身的限制，与显存大小无关。",
    ),
    "clues.shared_memory": (
        "Shared memory (/dev/shm), which data loaders and NCCL use, ran out. Docker gives only 64 MB without `--shm-size`.",
        "数据加载器和 NCCL 使用的共享内存（/dev/shm）耗尽了。不加 `--shm-size` 时 Docker 只提供 64 MB。",
    ),
    "clues.host": ("An allocation in the machine's RAM failed.", "在主机内存中分配失败。"),
    "clues.oom_killer": (
        "The system says that it killed the job for using too much RAM.",
        "系统明确表示，任务因占用内存过多而被终止。",
    ),
    "clues.killed": (
        "The process was killed from outside, as Linux does when RAM runs out. A full GPU raises an exception instead.",
        "进程是从外部被杀死的，Linux 在内存耗尽时就会这样做。显存不足只会抛出异常。",
    ),
    "clues.timeout": (
        "A rank waited too long for the others, and none printed a lack of memory. One may have hung, or taken another path through the code.",
        "某个进程等待其他进程超时，而且没有进程报告显存不足。可能有进程卡住了，或走了不同的代码分支。",
    ),
    "clues.signal": (
        "A native library crashed. A full GPU raises an exception instead.",
        "某个本地库崩溃了。显存不足只会抛出异常。",
    ),
    "clues.exception": (
        "The job ended with an error that is not about memory.",
        "任务因一个与显存无关的错误而结束。",
    ),
    "clues.library_fault": (
        "cuBLAS or cuDNN rejected a call: more often a wrong shape, dtype or version than a full card.",
        "cuBLAS 或 cuDNN 调用失败：多半是形状、精度或版本不对，而不是显存已满。",
    ),
    "clues.workspace": (
        "cuBLAS or cuDNN could not start, which often means that no memory was left for its workspace.",
        "cuBLAS 或 cuDNN 无法启动，往往是因为没有显存留给它的工作区。",
    ),
    "clues.library": (
        "A library could not get memory of its own, outside PyTorch's cache, so the card was full.",
        "某个库无法在 PyTorch 缓存之外申请到显存，说明显卡已满。",
    ),
    "clues.driver": (
        "The driver, and not PyTorch's allocator, found no memory. The card is often full before the job starts.",
        "报告显存不足的是驱动，而不是 PyTorch 的分配器。常见的情况是任务启动前显卡就已经满了。",
    ),
    "clues.nccl": (
        "NCCL found no memory for its buffers, which lie outside PyTorch's cache, so the card was full.",
        "NCCL 无法在 PyTorch 缓存之外申请缓冲区，说明显卡已满。",
    ),
    "clues.mention": (
        "The text speaks of running out of memory, with no figures. Activations are the commonest cause; the whole message would tell more.",
        "文本提到了显存不足，但没有给出数字。激活值是最常见的原因；提供完整的报错信息可以判断得更准。",
    ),
    # What cannot be ruled out
    "clues.maybe_activations": (
        "The step's saved activations may be what filled the card.",
        "也可能是这一步保存的激活值占满了显存。",
    ),
    "clues.maybe_not-oom": (
        "An index out of range, or mismatched CUDA libraries, gives the same message.",
        "索引越界或 CUDA 库版本不匹配也会产生同样的报错。",
    ),
    "clues.maybe_other-process": (
        "Another process may hold the card; nothing here rules that out.",
        "显卡也可能被其他进程占用，日志无法排除这一点。",
    ),
    "clues.maybe_weights": (
        "The weights may leave too little room for anything else.",
        "权重可能已经占去了大部分显存。",
    ),
    "clues.maybe_optimizer": (
        "Without adapters, gradients and optimizer state take at least three times the room of the weights.",
        "不使用适配器时，梯度和优化器状态至少是权重的三倍大。",
    ),
    "clues.maybe_placement": (
        "The job's own ranks may all be using one card.",
        "任务自己的多个进程可能挤在同一张卡上。",
    ),
    # The request
    "clues.enormous": (
        "It asked for {size:size}, more than any machine has: a wrong shape or an unintended broadcast.",
        "它申请了 {size:size}，没有机器有这么多：是形状错误或意外的广播。",
    ),
    "clues.cpu_allocator": (
        "It is the CPU's allocator that could not find {size:size}.",
        "无法分配 {size:size} 的是 CPU 的内存分配器。",
    ),
    "clues.pinning": (
        'It fails while pinning RAM, which CUDA also reports as "out of memory".',
        '失败发生在锁定主机内存时，CUDA 同样会把它报告为 "out of memory"。',
    ),
    "clues.attention_frame": (
        "It asks for {size:size} while computing attention scores or their mask.",
        "计算注意力分数或掩码时申请了 {size:size}。",
    ),
    "clues.logits_frame": (
        "It asks for {size:size} at the logits, of which the loss holds about three copies at once.",
        "处理 logits 时申请了 {size:size}，而损失函数会同时持有大约三份这样的副本。",
    ),
    "clues.shaped": ("The size fits {shape}.", "这个大小符合 {shape}。"),
    "clues.small_request": (
        "The request is small ({size:size}), so the card had filled up gradually, as it does with saved activations.",
        "这次申请很小（{size:size}），说明显存是逐渐被占满的，保存激活值时正是如此。",
    ),
    "clues.large_request": (
        "One tensor of {size:size} is {share:.0%} of the room: activations grow with batch and length.",
        "单个张量就有 {size:size}，占可用显存的 {share:.0%}：激活值随批大小和长度增长。",
    ),
    "clues.logits_sized": (
        "One tensor of {size:size} ({share:.0%} of the room) is often the logits or their gradient.",
        "单个 {size:size} 的张量（可用显存的 {share:.0%}）往往是 logits 或它的梯度。",
    ),
    "clues.attention_sized": (
        "One tensor of {size:size} ({share:.0%} of the room) may be attention scores.",
        "单个 {size:size} 的张量（可用显存的 {share:.0%}）可能是注意力分数。",
    ),
    "clues.weight_sized": (
        "The request is exactly one MLP weight of a well-known model, or its gradient or state.",
        "申请的大小恰好等于某个常见模型的一个 MLP 权重（或它的梯度、优化器状态）。",
    ),
    "clues.no_cache": (
        "Only {idle:size} of cache is unused: hardly anything has been freed yet, as while loading.",
        "空闲缓存只有 {idle:size}：几乎还没有释放过任何张量，加载模型时就是这样。",
    ),
    "clues.gathering": (
        "It fails while gathering one layer's sharded weights.",
        "失败发生在收集某一层被切分的权重时。",
    ),
    "clues.estimated": (
        "estimated for {model}: {billions:.1f} billion parameters at {bits} bits",
        "按 {model} 估算：{billions:.1f}B 参数，{bits} 位",
    ),
    # Who holds the card
    "clues.no_context": (
        "There was no room even for a CUDA context, before the job had put anything on the card.",
        "任务还没有往显卡上放任何东西，就连 CUDA 上下文都创建不了。",
    ),
    "clues.siblings": (
        "Processes {pids} share this card, and the others hold {size:size}. Such close ids suggest ranks of one job.",
        "进程 {pids} 共用这张卡，其他进程占了 {size:size}。进程号如此接近，多半属于同一个任务。",
    ),
    "clues.strangers": (
        "Other processes hold {size:size} of the card.",
        "其他进程占用了这张卡的 {size:size}。",
    ),
    "clues.stray_rank": (
        "Rank {rank} fails on GPU 0, which it shares with other processes, and not on a card of its own.",
        "进程 rank {rank} 是在与其他进程共用的 GPU 0 上失败的，而不是在它自己的卡上。",
    ),
    "clues.contexts": (
        "{count} other processes each keep a CUDA context on this card, {size:size} in all.",
        "另有 {count} 个进程在这张卡上各自创建了 CUDA 上下文，共 {size:size}。",
    ),
    "clues.mps_other": (
        "{size:size} is held outside PyTorch's tensors, by Metal's caches or by other programs.",
        "有 {size:size} 不属于 PyTorch 的张量，而是被 Metal 的缓存或其他程序占用。",
    ),
    "clues.was_free": (
        "The card had {free:size} free, which is enough: another process may have let go of it just then.",
        "显卡还有 {free:size} 空闲，本应足够：可能恰好有别的进程刚刚释放了显存。",
    ),
    "clues.page_file": (
        "On Windows and WSL, GPU memory needs RAM or a page file behind it, and fails like this without.",
        "在 Windows 和 WSL 上，显存需要主机内存或页面文件作为后备，不足时就会这样失败。",
    ),
    "clues.unaccounted": (
        "{size:size} of the card is not accounted for by this process's tensors.",
        "这张卡有 {size:size} 不属于本进程的张量。",
    ),
    "clues.piling": (
        "It fails where nn.DataParallel copies weights out from one card, or gathers outputs and gradients on it.",
        "失败发生在 nn.DataParallel 从主卡复制权重，或把输出和梯度汇总到主卡的时候。",
    ),
    "clues.replica": (
        "nn.DataParallel is in use, which loads its first card more than the others.",
        "任务使用了 nn.DataParallel，第一张卡的负担比其他卡重。",
    ),
    "clues.device_map": (
        "A device map spreads the layers over the cards, and leaves no room on each for activations.",
        "device map 把各层分散到多张卡上，但没有为各卡的激活值预留空间。",
    ),
    # What the job was doing
    "clues.unpickling": (
        "It fails in `torch.load`, which puts tensors back on the card that saved them, beside what is there.",
        "失败发生在 `torch.load` 中：它会把张量放回保存时所在的显卡，与已有内容并存。",
    ),
    "clues.collecting": (
        "Trainer is joining the logits of all evaluation batches on the card.",
        "Trainer 正在显卡上拼接所有评估批次的 logits。",
    ),
    "clues.generating": (
        "It fails while generating, when the key-value cache grows with each token.",
        "失败发生在生成阶段，KV 缓存会随每个 token 增长。",
    ),
    "clues.last_evaluation": (
        "The last thing that the job reported was evaluation.",
        "任务最后报告的动作是评估。",
    ),
    "clues.last_checkpoint": (
        "The last thing that the job reported was saving, or the end of training.",
        "任务最后报告的动作是保存模型或训练结束。",
    ),
    "clues.last_loading": ("The model was still loading.", "模型还在加载中。"),
    "clues.after_evaluation": (
        "It fails just after an evaluation, which may have left tensors behind.",
        "失败紧接在一次评估之后，评估可能留下了未释放的张量。",
    ),
    "clues.cache_reshaped": (
        "Evaluation uses other sizes than training, and leaves the cache cut up.",
        "评估所用的张量大小与训练不同，会把缓存切得很零碎。",
    ),
    "clues.resumed": (
        "The job had just resumed, and a loaded checkpoint can stay on the card.",
        "任务刚刚恢复训练，加载的检查点可能还留在显卡上。",
    ),
    "clues.due_evaluation": (
        "An evaluation was due after step {step:,}.",
        "第 {step:,} 步之后正好该做评估。",
    ),
    "clues.due_checkpoint": (
        "A checkpoint was due after step {step:,}.",
        "第 {step:,} 步之后正好该保存检查点。",
    ),
    "clues.second_step": (
        "It fails in the second step, the first that runs beside the optimizer's state.",
        "失败发生在第二步，这是第一次与优化器状态同时占用显存。",
    ),
    # Growth
    "clues.identical": (
        "The very same figures are printed after {first:,} steps and, in another run, after {second:,} ({places}). So one batch fails whenever it comes, and nothing leaks: a leak would fail at the same step each time.",
        "一次在 {first:,} 步之后、另一次在 {second:,} 步之后，打印出的数字完全相同（{places}）。可见是某个特定的批次，何时遇到就何时失败，并没有泄漏：如果是泄漏，每次都会在同一步失败。",
    ),
    "clues.high_water": (
        "{count} readings rise steadily from {first:size} to {last:size}. They count cache or a peak, which can also rise with no leak.",
        "{count} 次读数从 {first:size} 稳步升到 {last:size}。不过它们统计的是缓存或峰值，没有泄漏时也可能上升。",
    ),
    "clues.late_large": (
        "{done:,} steps fitted, so the model, the optimizer and a typical batch do. Then came one large request.",
        "前 {done:,} 步都正常，说明模型、优化器和一般的批次都放得下，随后出现了一次很大的申请。",
    ),
    "clues.late_small": (
        "{done:,} steps fitted, so the model, the optimizer and a typical batch do.",
        "前 {done:,} 步都正常，说明模型、优化器和一般的批次都放得下。",
    ),
    "clues.no_readings": (
        "Nothing here shows growth, but the log has no readings of memory to rule it out.",
        "没有任何增长的迹象，但日志里也没有显存读数可以排除它。",
    ),
    "clues.step_unknown": (
        "The log does not show whether earlier steps fitted. If they did, this batch is longer.",
        "日志看不出之前的步骤是否正常。如果正常，那就是这个批次更长。",
    ),
    "clues.dispatched": (
        "The loader found too little room on the card for the model.",
        "加载器发现显卡上没有足够的空间放下模型。",
    ),
    "clues.occupied": (
        "The card was already in use when the engine started.",
        "推理引擎启动时显卡已经被占用。",
    ),
    "clues.no_launcher": (
        "{count} cards are visible to plain `python`, so Trainer uses nn.DataParallel, which gathers outputs and gradients on GPU 0.",
        "直接用 `python` 启动且有 {count} 张卡可见，Trainer 会使用 nn.DataParallel，把输出和梯度都汇总到 GPU 0。",
    ),
    "clues.between_steps": (
        "It fails between steps, where Trainer evaluates and saves.",
        "失败发生在两步之间，Trainer 正是在这里评估和保存。",
    ),
    "clues.said_evaluation": (
        "The report says that it fails when evaluating.",
        "报告者说失败发生在评估时。",
    ),
    "clues.said_checkpoint": (
        "The report says that it fails when saving or resuming.",
        "报告者说失败发生在保存或恢复时。",
    ),
    "clues.last_frame": (
        "The last frame was making this tensor, though its size is not given.",
        "最后一层调用正在创建这种张量，不过没有给出大小。",
    ),
    "clues.eager": (
        "This job uses eager attention, as transformers does before torch 2.1.1, so the whole matrix of scores is built.",
        "这个任务使用 eager 注意力（torch 2.1.1 之前 transformers 默认如此），会生成完整的分数矩阵。",
    ),
    "clues.measured": (
        "`oomcast run` watched this job, and measured it.",
        "`oomcast run` 监测了这个任务，这是它实测的结论。",
    ),
    "clues.no_stacks": (
        "The snapshot has too few stacks to say whose tensors these are. Activations are the commonest cause.",
        "快照中的调用栈太少，看不出这些张量属于谁。激活值是最常见的原因。",
    ),
    "clues.first_use": (
        "Loading is the job's first use of the card, and a model that is too large fails in PyTorch's allocator, with figures.",
        "加载模型是任务第一次使用这张卡；如果是模型太大，报错会来自 PyTorch 的分配器并带有具体数字。",
    ),
    "clues.listed_full": ("A card is listed as nearly full.", "粘贴的信息显示有一张卡几乎已满。"),
}
