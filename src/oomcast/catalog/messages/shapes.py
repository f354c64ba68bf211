MESSAGES = {
    "shapes.logits": (
        "{shape} {dtype}: the logits of a batch about {length:,} tokens long",
        "{shape} {dtype}：一个长约 {length:,} 个 token 的批次的 logits",
    ),
    "shapes.logits_tokens": (
        "{shape} {dtype}: the logits of about {length:,} tokens, all rows together",
        "{shape} {dtype}：约 {length:,} 个 token（所有样本合计）的 logits",
    ),
    "shapes.attention": (
        "{shape} {dtype}: attention scores at about {length:,} tokens",
        "{shape} {dtype}：长度约 {length:,} 个 token 时的注意力分数",
    ),
    "shapes.encoder": (
        "{shape} {dtype}: the attention scores of an image encoder ({encoder})",
        "{shape} {dtype}：图像编码器（{encoder}）的注意力分数",
    ),
    "shapes.mlp": (
        "{shape} {dtype}: the activations inside one MLP",
        "{shape} {dtype}：一个 MLP 内部的激活值",
    ),
    "shapes.hidden": (
        "{shape} {dtype}: one layer's hidden states",
        "{shape} {dtype}：一层的隐藏状态",
    ),
    "shapes.mlp_weight": (
        "{shape} {dtype}: one MLP weight, or its gradient or state",
        "{shape} {dtype}：一个 MLP 权重，或它的梯度、优化器状态",
    ),
    "shapes.embedding": (
        "{shape} {dtype}: the embedding or output matrix, or its gradient or state",
        "{shape} {dtype}：词嵌入或输出矩阵，或它的梯度、优化器状态",
    ),
    "shapes.projection": (
        "{shape} {dtype}: one attention weight, or its gradient or state",
        "{shape} {dtype}：一个注意力权重，或它的梯度、优化器状态",
    ),
    "shapes.if_model": ("{shape}, if the model is like {model}", "{shape}（如果模型类似 {model}）"),
    "shapes.shard": (
        "one rank's fp32 share, 1/{ranks}, of all the parameters, or of their gradients or state",
        "全部参数（或其梯度、优化器状态）分给一个进程的 1/{ranks}，fp32",
    ),
}
