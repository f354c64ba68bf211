"""Messages about a job that generates its batches, and about its rollout engine."""

MESSAGES = {
    "rollouts.shape": (
        "{prompts} x {generations} x ({prompt:,} + {completion:,})",
        "{prompts} x {generations} x ({prompt:,} + {completion:,})",
    ),
    "rollouts.longest": (
        "The longest is {shape}: prompts x generations x (prompt + completion tokens).",
        "最长的一次为 {shape}，即提示数 x 每条提示的回答数 x（提示 + 回答的 token 数）。",
    ),
    "rollouts.batch": (
        "{rows} x {length:,} tokens, of a rollout of {shape}",
        "{rows} x {length:,} 个 token，来自形状为 {shape} 的 rollout",
    ),
    "rollouts.phases": ("The peak of each phase: {parts}.", "各阶段的峰值：{parts}。"),
    "rollouts.budget": (
        "With gpu_memory_utilization {share:.3g}, it has {weights:size} of weights, {activations:size} of activations, {graphs:size} of CUDA graphs and a KV cache of {kv_cache:size}.",
        "gpu_memory_utilization 为 {share:.3g} 时，它的权重占 {weights:size}，激活值占 {activations:size}，CUDA Graph 占 {graphs:size}，KV cache 占 {kv_cache:size}。",
    ),
    "rollouts.holds": (
        "The cache holds {count:,} sequence(s) of {length:,} tokens at once.",
        "KV cache 可同时容纳 {count:,} 条 {length:,} 个 token 的序列。",
    ),
    "rollouts.sleeps": ("It sleeps while the trainer works.", "trainer 工作时它处于休眠状态。"),
    "rollouts.range": (
        "A share from {lowest:.2f} to {highest:.2f} works, and holds {least:,} to {most:,} sequences.",
        "显存比例在 {lowest:.2f} 到 {highest:.2f} 之间都可行，可容纳 {least:,} 到 {most:,} 条序列。",
    ),
    "rollouts.recommended": (
        "{share:.2f} is recommended, and holds {count:,}.",
        "建议设为 {share:.2f}，可容纳 {count:,} 条。",
    ),
    "rollouts.no_share": (
        "No share leaves a safe margin: it needs {lowest:.2f} to start, and that leaves the rest of the job too little.",
        "没有哪个显存比例能留出安全余量：它至少需要 {lowest:.2f} 才能启动，而剩下的显存不够任务的其余部分使用。",
    ),
    "rollouts.too_large": (
        "No share works: it needs {lowest:.2f} times the whole GPU to start.",
        "没有可行的显存比例：它需要整张 GPU 的 {lowest:.2f} 倍显存才能启动。",
    ),
    "rollouts.next_serve": ("Start it:", "启动它："),
    # Why it failed
    "rollouts.starts": ("when vLLM starts", "vLLM 启动时"),
    "rollouts.starved": (
        "A share of {share:.3g} leaves as little as {cache:size} for its KV cache, and one sequence of its max_model_len, {length:,} tokens, needs {needed:size}.",
        "显存比例 {share:.3g} 给 KV cache 留下的显存最少只有 {cache:size}，而一条长度为 max_model_len（{length:,} 个 token）的序列就需要 {needed:size}。",
    ),
    "rollouts.not_free": (
        "To start with a share of {share:.3g}, it wants {size:size} to be free, and only {free:size} is.",
        "以 {share:.3g} 的显存比例启动时，它要求有 {size:size} 空闲显存，但只有 {free:size}。",
    ),
    "rollouts.no_room": (
        "With a share of {share:.3g}, {part} needs {size:size}, and only {free:size} is free.",
        "显存比例为 {share:.3g} 时，{part}需要 {size:size}，但空闲显存只有 {free:size}。",
    ),
    "rollouts.too_much": (
        "With a share of {share:.3g} it holds {held:size}, which leaves the trainer {left:size}.",
        "显存比例为 {share:.3g} 时它占用 {held:size}，只给 trainer 留下 {left:size}。",
    ),
    # Its parts, by the names of their allocations
    "rollouts.vllm.weights": ("vLLM's copy of the model", "vLLM 的模型副本"),
    "rollouts.vllm.kv_cache": ("vLLM's KV cache", "vLLM 的 KV cache"),
    "rollouts.vllm.free_check": ("what vLLM wants free at its start", "vLLM 启动时要求空闲的显存"),
    "rollouts.vllm.activations": ("vLLM's largest batch", "vLLM 的最大 batch"),
    "rollouts.vllm.graphs": ("vLLM's pool of CUDA graphs", "vLLM 的 CUDA Graph"),
    "rollouts.vllm.libraries": ("vLLM's memory outside PyTorch", "vLLM 在 PyTorch 之外的显存"),
    "rollouts.vllm.nccl": ("vLLM's NCCL communicator", "vLLM 的 NCCL 通信器"),
    "rollouts.vllm.transfer": ("a buffer for sending weights to vLLM", "向 vLLM 发送权重的缓冲区"),
    # Fixes
    "rollouts.fix_share": ("a share of {share:.2f} for vLLM", "把 vLLM 的显存比例设为 {share:.2f}"),
    "rollouts.fix_length": (
        "a max_model_len of {length:,} for vLLM",
        "把 vLLM 的 max_model_len 设为 {length:,}",
    ),
    "rollouts.fix_sleep": ("sleep mode for vLLM", "让 vLLM 休眠"),
    "rollouts.fix_batch": ("a generation batch of {size}", "每次生成 {size} 条回答"),
    "rollouts.fix_completion": (
        "completions of at most {length:,} tokens",
        "回答最长 {length:,} 个 token",
    ),
    "rollouts.fix_generations": (
        "{count} generations for each prompt",
        "每条提示生成 {count} 条回答",
    ),
    "rollouts.cuts": (
        "Longer completions are cut off, which changes their rewards.",
        "更长的回答会被截断，它们的奖励也随之改变。",
    ),
    "rollouts.noisier": (
        "Each advantage comes from a smaller group, and so is noisier.",
        "每个优势值来自更小的组，噪声更大。",
    ),
    "rollouts.other_mean": (
        "This loss is not a plain mean over completions, so they count for a little more or less than they did.",
        "这种损失不是对各条回答的简单平均，因此每条回答的权重会略有变化。",
    ),
    "rollouts.other_batch": (
        "A rollout has {after} completions, and no longer {before}.",
        "每次 rollout 的回答数从 {before} 变为 {after}。",
    ),
}
