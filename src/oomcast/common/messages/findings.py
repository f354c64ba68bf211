"""What really ran, where it differs from what was asked."""

MESSAGES = {
    "findings.widened": (
        "The checkpoint is {stored}, but the weights are held in float32: {size:size}, twice as much.",
        "检查点是 {stored}，但权重以 float32 保存：{size:size}，是原来的两倍。",
    ),
    "findings.upcast": (
        "Beside the quantized layers, {size:size} of frozen weights are in float32. prepare_model_for_kbit_training does this.",
        "除量化层外，还有 {size:size} 的冻结权重是 float32。prepare_model_for_kbit_training 会造成这种情况。",
    ),
    "findings.autocast_only": (
        "Only the arithmetic is {dtype}: {size:size} of frozen weights are still float32. Load the model in {dtype}.",
        "只有运算使用 {dtype}：{size:size} 的冻结权重仍是 float32。请以 {dtype} 加载模型。",
    ),
    "findings.float32": (
        "Everything runs in float32: neither bf16 nor fp16 is in effect.",
        "全部以 float32 运行：bf16 和 fp16 都没有生效。",
    ),
    "findings.checkpointing": (
        "Gradient checkpointing is set, but no layer was recomputed, so it saves nothing.",
        "已设置梯度检查点，但没有任何层被重新计算，因此没有节省显存。",
    ),
    "findings.checkpointing_eval": (
        "Gradient checkpointing is set, but does nothing while the model is in eval mode. Call model.train().",
        "已设置梯度检查点，但模型处于 eval 模式时它不起作用。请调用 model.train()。",
    ),
    "findings.eager": (
        "Attention is eager: each layer keeps a length x length score matrix for every head.",
        "注意力使用 eager 实现：每层的每个头都保存一个 长度 x 长度 的分数矩阵。",
    ),
    "findings.math": (
        "No fused kernel accepts this attention on this card, so sdpa fell back to its math kernel, whose memory grows with the square of the length.",
        "在这张显卡上没有融合内核能处理该注意力，sdpa 退回到 math 内核，其显存随长度的平方增长。",
    ),
    "findings.vision": (
        "{count} adapters are inside the vision tower ({tower}), so its activations are kept for backward too.",
        "有 {count} 个适配器位于视觉塔（{tower}）内，因此它的激活也要为反向传播保留。",
    ),
}
