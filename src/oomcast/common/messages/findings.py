"""Messages that say where a job really ran differently from what its settings suggest."""

MESSAGES = {
    "findings.widened": (
        "The checkpoint is stored in {stored}, but the weights are loaded in float32, so they take {size:size}, twice as much.",
        "检查点以 {stored} 存储，但权重以 float32 加载，因此占用 {size:size}，是原来的两倍。",
    ),
    "findings.upcast": (
        "Apart from the quantized layers, {size:size} of frozen weights are in float32. That comes from loading the model in float32, or from prepare_model_for_kbit_training.",
        "除量化层外，还有 {size:size} 的冻结权重是 float32。原因是模型按 float32 加载，或者调用了 prepare_model_for_kbit_training。",
    ),
    "findings.autocast_only": (
        "Autocast makes only the computation {dtype}: {size:size} of frozen weights are still stored in float32. Load the model in {dtype}.",
        "autocast 只让计算使用 {dtype}：{size:size} 的冻结权重仍以 float32 存放。请以 {dtype} 加载模型。",
    ),
    "findings.float32": (
        "Everything runs in float32: neither bf16 nor fp16 is in effect.",
        "全部以 float32 运行：bf16 和 fp16 都没有生效。",
    ),
    "findings.checkpointing": (
        "Gradient checkpointing is turned on, but no layer was recomputed, so it saves no memory.",
        "已设置梯度检查点，但没有任何层被重新计算，因此没有节省显存。",
    ),
    "findings.checkpointing_eval": (
        "Gradient checkpointing is turned on, but it does nothing while the model is in eval mode. Call model.train().",
        "已设置梯度检查点，但模型处于 eval 模式时它不起作用。请调用 model.train()。",
    ),
    "findings.offloaded": (
        "The device map leaves {size:size} of weights off the GPU, as it does when they do not fit. Such layers serve for inference, and training usually fails on them. Load the model in 4 bits, or use more GPU memory.",
        "设备映射把 {size:size} 的权重留在了显卡之外，权重放不下时就会这样。这些层可用于推理，但训练通常会在它们上面失败。请以 4 位加载模型，或使用更多显存。",
    ),
    "findings.unquantized": (
        "Quantized weights were asked for, but no layer of the model is quantized.",
        "已要求量化权重，但模型中没有任何层被量化。",
    ),
    "findings.experts": (
        "The experts are not quantized, and take {size:size}. bitsandbytes replaces only linear layers, and this model keeps its experts in one tensor for each layer.",
        "专家权重没有被量化，共占用 {size:size}。bitsandbytes 只替换线性层，而这个模型把每层的专家存放在一个张量里。",
    ),
    "findings.attention_ignored": (
        "The model is set to {asked} attention, but its code computes the length x length scores by itself, and calls no fused kernel.",
        "模型设置为 {asked} 注意力，但它的代码自行计算 长度 x 长度 的分数矩阵，没有调用任何融合内核。",
    ),
    "findings.liger": (
        "use_liger_kernel is turned on, but Liger replaced no layer of this model ({model}).",
        "已设置 use_liger_kernel，但 Liger 没有替换这个模型（{model}）的任何层。",
    ),
    "findings.allocator_variable": (
        "PYTORCH_ALLOC_CONF={options} has no effect, because torch reads that name only from 2.10. Set PYTORCH_CUDA_ALLOC_CONF instead.",
        "PYTORCH_ALLOC_CONF={options} 没有生效，因为 torch 从 2.10 起才读取这个变量名。请改用 PYTORCH_CUDA_ALLOC_CONF。",
    ),
    "findings.eager": (
        "The model uses eager attention, so each layer keeps a length x length score matrix for every head.",
        "注意力使用 eager 实现：每层的每个头都保存一个 长度 x 长度 的分数矩阵。",
    ),
    "findings.math": (
        "No fused kernel supports this attention call on this GPU, so sdpa fell back to its math kernel, whose memory grows with the square of the sequence length.",
        "这张显卡上没有融合内核支持该注意力调用，sdpa 退回到 math 内核，其显存随序列长度的平方增长。",
    ),
    "findings.vision": (
        "{count} adapters are inside the vision tower ({tower}), so its activations are kept for backward too.",
        "有 {count} 个适配器位于视觉编码器（{tower}）内，因此它的激活值也要为反向传播保留。",
    ),
}
